"""Progress messages of the launcher and the supervisor."""

import sys


def print_status(message: str) -> None:
    """Prints `message` to stderr at once, which leaves stdout to the command's result."""
    print(message, file=sys.stderr, flush=True)
