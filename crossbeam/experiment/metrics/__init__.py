"""Turns the metrics of training steps into rows, and writes the rows to trackers."""
