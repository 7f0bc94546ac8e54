"""The exceptions that end a command, each with its exit status, and parts of their messages."""

import difflib
import re
from collections.abc import Collection, Iterable


class Error(Exception):
    """A failure that a command reports as one line, with no traceback.

    Attributes:
        status: The command's exit status.
    """

    status = 1


class InputError(Error, ValueError):
    """An invalid setting, file or directory. A command exits with status 2."""

    status = 2


class DownloadError(InputError):
    """A model or data set may exist, but cannot be downloaded on this machine."""


class Stopped(Error):
    """The run was interrupted, and the same command resumes it. A command exits with status 75."""

    status = 75


class DeviceError(Stopped):
    """A device, an interconnect or the rendezvous failed, so JAX is unusable in this process."""


class OutOfMemoryError(Error):
    """A device ran out of memory. A restart would fail in the same way."""


class DivergenceError(Error):
    """Training became non-finite at `step`, or its metric passed `stop.floor`."""

    def __init__(self, step: int, reason: str) -> None:
        super().__init__(step, reason)
        self.step = step
        self.reason = reason

    def __str__(self) -> str:
        return f"diverged at step {self.step}: {self.reason}"


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Returns the remedy for an unknown `name`: the most similar valid name, or else all of them.

    >>> suggest_name("adam", ["adamw", "muon"])
    'did you mean adamw?'
    """
    valid_names = list(valid_names)
    matches = difflib.get_close_matches(name.lower(), valid_names, n=1)
    if matches:
        return f"did you mean {matches[0]}?"
    return f"use one of {', '.join(valid_names)}"


def format_nearest_values(value: int, valid_values: Iterable[int]) -> str:
    """Returns the valid numbers on either side of `value`.

    >>> format_nearest_values(12, [4, 8, 16, 32])
    '8 or 16'
    """
    valid_values = sorted(valid_values)
    smaller = [number for number in valid_values if number < value]
    larger = [number for number in valid_values if number >= value]
    return " or ".join(map(str, smaller[-1:] + larger[:1]))


def select_matching_names(pattern: str, names: Collection[str], setting: str) -> set[str]:
    """Returns the `names` in which the regular expression `pattern` matches.

    Args:
        pattern: The setting's value. An empty pattern selects nothing.
        names: The names to search.
        setting: The setting's name, for the error message.

    Raises:
        InputError: If `pattern` is not empty and matches no name.
    """
    if not pattern:
        return set()
    matches = {name for name in names if re.search(pattern, name)}
    if not matches:
        raise InputError(f"{setting}={pattern!r} matches none of {', '.join(names)}")
    return matches
