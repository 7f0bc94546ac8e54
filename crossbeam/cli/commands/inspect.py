"""The `crossbeam inspect` command."""

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import print_result
from crossbeam.errors import Error


def inspect_run(args: Arguments) -> None:
    """Prints a summary of the run. With `--verify`, raises Error if any stored file is corrupt."""
    from crossbeam.analysis import inspection

    flags = args.flags
    if not flags.verify:
        print_result(inspection.describe_run(flags.workdir, flags.step), as_json=flags.json)
        return
    problems = inspection.verify_run(flags.workdir)
    try:
        summary = inspection.describe_run(flags.workdir, flags.step)
    except Error:
        if not problems:
            raise
        summary = {}  # The corruption is the more useful thing to report.
    print_result({**summary, "damaged": problems}, as_json=flags.json)
    if problems:
        details = "; ".join(_format_problem(item, problem) for item, problem in problems.items())
        raise Error(f"{flags.workdir} is corrupt: {details}")


def _format_problem(step_or_file_name: int | str, problem: str) -> str:
    if isinstance(step_or_file_name, int):
        return f"checkpoint {step_or_file_name}: {problem}"
    return f"{step_or_file_name} {problem}"


COMMAND = Command(
    name="inspect",
    summary="Show a run's progress and checkpoints, and optionally verify its checksums.",
    execute=inspect_run,
    required_flags=("workdir",),
    optional_flags=("step", "verify", "json"),
)
