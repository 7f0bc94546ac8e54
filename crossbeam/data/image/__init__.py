"""Labelled images, and their decoding, resizing and augmentation."""
