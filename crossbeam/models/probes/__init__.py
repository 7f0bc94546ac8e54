"""Checks that run one of the user's parts alone, to find which inputs its output depends on."""
