"""Finds the runs that a user names: by a sweep's directory, or as `WORKDIR@STEP`."""

from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.run_directory import RunDirectory


def find_runs(workdir: paths.PathLike) -> list[RunDirectory]:
    """Returns the run in `workdir`, or else the runs of the sweep in it, sorted by name.

    A run that has been launched and hasn't started yet is included.

    Raises:
        InputError: `workdir` holds neither a run nor a sweep.
    """
    root = RunDirectory(workdir)
    children = [RunDirectory(path) for path in paths.list_directory(root.path)]
    if _is_started_or_launched(root):
        return [root]
    runs = [child for child in children if _is_started_or_launched(child)]
    if not runs:
        raise InputError(f"{root.path} holds no run and no sweep")
    return sorted(runs, key=lambda run: run.path.name)


def _is_started_or_launched(run_directory: RunDirectory) -> bool:
    return run_directory.contains_run() or bool(run_directory.read_status_file("launch"))


def parse_run_reference(reference: str) -> tuple[RunDirectory, str] | None:
    """Returns the run and the step that `WORKDIR` or `WORKDIR@STEP` names, or None for no run.

    The step is "latest" by default, and isn't validated. A run whose path contains `@` takes
    precedence.
    """
    prefix, _, suffix = reference.rpartition("@")
    for workdir, step in (reference, "latest"), (prefix, suffix):
        if workdir and RunDirectory(workdir).contains_run():
            return RunDirectory(workdir), step
    return None


def parse_branch_from(branch_from: str) -> tuple[RunDirectory, str]:
    """Returns the parent run and the step that the setting `branch_from` names.

    Raises:
        InputError: `branch_from` names no run.
    """
    reference = parse_run_reference(branch_from)
    if reference is None:
        raise InputError(f"branch_from: {branch_from} names no run; use RUN@STEP")
    return reference
