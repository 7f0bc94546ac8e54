"""The `crossbeam stop` command.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.commands.status import print_unit_table


def stop_runs(args: Arguments) -> None:
    """Stops every unit in `--workdir`, waits until they have saved, and prints their states."""
    from crossbeam.cluster import unit_status

    unit_status.stop_units(args.flags.workdir)
    print_unit_table(args)


COMMAND = Command(
    name="stop",
    summary="Save a checkpoint and stop, for a run or for every unit of a sweep.",
    execute=stop_runs,
    required_flags=("workdir",),
    optional_flags=("json",),
)
