"""Finds stop strings in generated text, which must be decoded with its special tokens."""

from collections.abc import Iterable


def find_first_stop(text: str, stop_strings: Iterable[str]) -> int | None:
    """Returns the index in `text` at which the earliest of `stop_strings` starts, or None."""
    return min((text.index(stop) for stop in stop_strings if stop and stop in text), default=None)
