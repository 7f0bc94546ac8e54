"""The `crossbeam status` command.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import format_value, print_result


def print_unit_table(args: Arguments) -> None:
    """Prints one row for each unit in `--workdir`, or with `--json`, one object with all rows."""
    from crossbeam.cluster import unit_status

    units = unit_status.describe_units(args.flags.workdir)
    if args.flags.json:
        print_result({"units": units}, as_json=True)
        return
    header = list(units[0])
    rows = [header, *(list(map(format_value, unit.values())) for unit in units)]
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, column_widths)).rstrip())


COMMAND = Command(
    name="status",
    summary="Show each unit's state, step and best metric.",
    execute=print_unit_table,
    required_flags=("workdir",),
    optional_flags=("json",),
)
