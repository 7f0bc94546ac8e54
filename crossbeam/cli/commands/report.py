"""The `crossbeam report` command."""

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command


def write_report(args: Arguments) -> None:
    """Writes the comparison of the listed directories to `--out`, and prints its summary table."""
    from crossbeam.analysis.comparison import compare

    comparison = compare(args.positional_args)
    comparison.save(args.flags.out, args.flags.x)
    print(comparison)


COMMAND = Command(
    name="report",
    summary="Compare the runs or sweeps in several directories, in one HTML report.",
    execute=write_report,
    required_flags=("out",),
    optional_flags=("x",),
    positional_usage="DIR ...",
)
