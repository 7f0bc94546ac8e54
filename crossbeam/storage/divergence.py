"""The status file in a run directory that records at which step the run diverged, and why."""

from crossbeam.errors import DivergenceError
from crossbeam.storage.run_directory import RunDirectory

STATUS_NAME = "divergence"


def write_divergence(run_directory: RunDirectory, divergence: DivergenceError) -> None:
    """Stores `divergence` until training next starts in `run_directory`."""
    run_directory.write_status_file(
        STATUS_NAME, {"step": divergence.step, "reason": divergence.reason}
    )


def read_divergence(run_directory: RunDirectory) -> DivergenceError | None:
    """Returns how the latest training in `run_directory` diverged, or None if it didn't."""
    status = run_directory.read_status_file(STATUS_NAME)
    return DivergenceError(status["step"], status["reason"]) if "step" in status else None


def clear_divergence(run_directory: RunDirectory) -> None:
    """Clears the stored divergence, since a resume repeats the steps after the checkpoint."""
    if run_directory.read_status_file(STATUS_NAME):
        run_directory.write_status_file(STATUS_NAME, {})
