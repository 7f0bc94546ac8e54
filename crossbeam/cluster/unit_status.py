"""Reads and controls launched units, for `crossbeam status`, `logs` and `stop`.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import time
from collections.abc import Iterator
from typing import Literal, TypedDict

from crossbeam.cluster import status_files
from crossbeam.cluster.backends.base import Backend, SchedulerState
from crossbeam.cluster.backends.registry import DEFAULT_BACKEND, load_backend_class
from crossbeam.cluster.status_files import LaunchRecord
from crossbeam.errors import InputError
from crossbeam.storage import divergence, paths
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.storage.run_lookup import find_runs

type UnitState = Literal["queued", "running", "finished", "failed", "stopped", "interrupted"]

ACTIVE_STATES = ("queued", "running")
STOP_POLL_INTERVAL_S = 1


class UnitSummary(TypedDict):
    """One row of `crossbeam status`. The numbers are None until the first checkpoint."""

    unit: str
    state: UnitState
    step: int | None
    steps: int | None
    metric: str | None
    best: float | None
    reason: str


def get_unit_state(run_directory: RunDirectory, launch_record: LaunchRecord) -> UnitState:
    """Returns a unit's state, from its scheduler, its supervisors' reports and its checkpoints."""
    # The scheduler is asked first, so that a job that ends meanwhile has written its last report.
    backend = _load_backend_class(launch_record)
    scheduler_state: SchedulerState = "ended"
    if launch_record:
        scheduler_state = backend.get_job_state(launch_record["handle"])
    reports = status_files.read_host_reports(run_directory, launch_record.get("launch"))
    host_states = {report["state"] for report in reports}
    if run_directory.has_live_writer():
        return "running"
    stop_requested = bool(launch_record) and status_files.is_stop_requested(
        run_directory, launch_record["launch"]
    )

    has_final_report = not host_states.isdisjoint({"finished", "failed", "stopped"})
    if scheduler_state in ACTIVE_STATES and not has_final_report:
        # A "running" report can outlive its host, so it counts only if the scheduler cannot tell.
        if "running" in host_states and not backend.detects_running_state:
            return "running"
        if "waiting" in host_states and not stop_requested:
            return "queued"
        if scheduler_state == "running":
            return "running"
        return "stopped" if stop_requested else "queued"

    if "failed" in host_states:
        return "failed"
    if "finished" in host_states:
        return "finished"
    if stop_requested:
        return "stopped"
    if scheduler_state == "failed":
        return "failed"
    return _infer_state_from_checkpoint(run_directory, scheduler_state)


def _infer_state_from_checkpoint(
    run_directory: RunDirectory, scheduler_state: SchedulerState
) -> UnitState:
    """Returns the state of a unit that has ended without a final report from a supervisor."""
    metadata = run_directory.read_latest_metadata()
    diverged = divergence.read_divergence(run_directory)
    if metadata is None:
        if diverged:
            return "failed"
        return "finished" if scheduler_state == "succeeded" else "interrupted"
    if not metadata.finished:
        return "failed" if diverged else "interrupted"
    # A finished run may since have been extended, and have diverged before its next checkpoint.
    return "failed" if diverged and diverged.step > metadata.step else "finished"


def get_state_reason(
    run_directory: RunDirectory, launch_record: LaunchRecord, state: UnitState
) -> str:
    """Returns why a unit in `state` is queued, has failed or has diverged, or an empty string."""
    reasons = []
    if state in ("queued", "failed"):
        reports = status_files.read_host_reports(run_directory, launch_record.get("launch"))
        host_reasons = [
            report["reason"] for report in reports if report["state"] in ("failed", "waiting")
        ]
        reasons = host_reasons[:1]
    if state == "queued":
        backend = _load_backend_class(launch_record)
        reasons.append(backend.get_queue_reason(launch_record["handle"]))
    elif state != "running" and not reasons:
        diverged = divergence.read_divergence(run_directory)
        if diverged:
            reasons.append(str(diverged))
    return "; ".join(filter(None, reasons))


def describe_units(workdir: paths.PathLike) -> list[UnitSummary]:
    """Returns a summary of the run in `workdir`, or of each unit of the sweep in it."""
    return [_describe_unit(run_directory) for run_directory in find_runs(workdir)]


def _describe_unit(run_directory: RunDirectory) -> UnitSummary:
    metadata = run_directory.read_latest_metadata()
    best_evaluation = metadata.best_evaluation if metadata else None
    launch_record = status_files.read_launch_record(run_directory)
    state = get_unit_state(run_directory, launch_record)
    return {
        "unit": run_directory.path.name,
        "state": state,
        "step": metadata.step if metadata else None,
        "steps": metadata.total_steps if metadata else None,
        "metric": best_evaluation.get("metric") if best_evaluation else None,
        "best": best_evaluation.get("value") if best_evaluation else None,
        "reason": get_state_reason(run_directory, launch_record, state),
    }


def stop_units(workdir: paths.PathLike) -> None:
    """Stops the run or the sweep in `workdir`, and blocks until every unit has saved and ended."""
    active_units = list(filter(_is_active, find_runs(workdir)))
    while active_units:
        # The request is repeated, because a run ignores requests that predate its start.
        for run_directory in active_units:
            _request_unit_stop(run_directory)
        time.sleep(STOP_POLL_INTERVAL_S)
        active_units = list(filter(_is_active, active_units))


def _is_active(run_directory: RunDirectory) -> bool:
    launch_record = status_files.read_launch_record(run_directory)
    return get_unit_state(run_directory, launch_record) in ACTIVE_STATES


def _request_unit_stop(run_directory: RunDirectory) -> None:
    """Writes a stop request, and cancels the unit's job if it is still queued."""
    launch_record = status_files.read_launch_record(run_directory)
    was_queued = get_unit_state(run_directory, launch_record) == "queued"
    status_files.request_stop(run_directory, launch_record.get("launch"))
    if was_queued:
        _load_backend_class(launch_record).cancel_job(launch_record["handle"])


def follow_log(workdir: paths.PathLike) -> Iterator[bytes]:
    """Yields a unit's output from its beginning, for as long as the unit is queued or running.

    A line is added whenever the result of `get_state_reason` changes.

    Raises:
        InputError: `workdir` contains several units.
    """
    run_directory, *other_units = find_runs(workdir)
    if other_units:
        raise InputError(
            f"--workdir={workdir} contains a sweep; name one unit, such as {run_directory.path}"
        )
    launch_record = status_files.read_launch_record(run_directory)
    log_path = launch_record.get("output") or f"{run_directory.path}/logs/rank_0.log"
    offset = 0
    previous_reason = ""
    while True:
        state = get_unit_state(run_directory, launch_record)
        size = paths.get_size(paths.resolve(log_path)) or 0
        if size > offset:
            yield paths.read_range(log_path, offset, size - offset)
            offset = size
        reason = get_state_reason(run_directory, launch_record, state)
        if reason and reason != previous_reason:
            yield f"crossbeam: {state}: {reason}\n".encode()
        previous_reason = reason
        if state not in ACTIVE_STATES:
            return
        time.sleep(_load_backend_class(launch_record).log_poll_interval_s)


def _load_backend_class(launch_record: LaunchRecord) -> type[Backend]:
    """Returns the unit's backend. A run that was not launched counts as a local one."""
    return load_backend_class(launch_record.get("backend", DEFAULT_BACKEND))
