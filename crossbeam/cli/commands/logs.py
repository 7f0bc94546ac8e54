"""The `crossbeam logs` command.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import sys

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command


def print_log(args: Arguments) -> None:
    """Copies the unit's log to stdout as it grows, until the unit has ended."""
    from crossbeam.cluster import unit_status

    for chunk in unit_status.follow_log(args.flags.workdir):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


COMMAND = Command(
    name="logs",
    summary="Print a unit's output, and follow it until the unit ends.",
    execute=print_log,
    required_flags=("workdir",),
)
