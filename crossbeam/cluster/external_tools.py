"""Runs the command-line clients of schedulers and image builders."""

import shutil
import subprocess

from crossbeam.errors import InputError


def run_tool(
    program: str,
    *args: str,
    package: str | None = None,
    stdin: str | None = None,
    ignored_error: str | None = None,
) -> str:
    """Runs `program` and returns its stdout, without surrounding whitespace.

    Args:
        program: The name of an executable on the PATH.
        *args: Its arguments.
        package: What to install if `program` is missing. The default is `program`.
        stdin: The text to write to its standard input.
        ignored_error: A failure whose stderr contains this text is not an error.

    Raises:
        InputError: The program is missing, or exits with a nonzero status.
    """
    if not shutil.which(program):
        raise InputError(f"{program} is not on the PATH; install {package or program}")
    result = subprocess.run([program, *args], input=stdin, capture_output=True, text=True)
    is_ignored = ignored_error is not None and ignored_error in result.stderr
    if result.returncode != 0 and not is_ignored:
        last_lines = result.stderr.strip().splitlines()[-2:]
        raise InputError(f"{program} failed: {' '.join(last_lines)}")
    return result.stdout.strip()
