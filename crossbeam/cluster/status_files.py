"""The JSON files in a unit's `logs/`, through which the processes of a launch communicate.

| File | Written by | Content |
|---|---|---|
| `launch.json` | the launcher | A `LaunchRecord` |
| `host-NAME.json` | each supervisor | A `HostReport` |
| `stop.json` | `crossbeam stop` | The ID of the launch to stop, and the time of the request |
| `prepare.json` | `crossbeam prepare` | The index of the last part that it tokenized |

Other versions of crossbeam read and write the same files, so their keys must not change.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import time
from typing import Literal, TypedDict, cast

from crossbeam.cluster.backends.base import SchedulerHandle
from crossbeam.storage import paths
from crossbeam.storage.run_directory import RunDirectory

type HostState = Literal["waiting", "running", "interrupted", "finished", "failed", "stopped"]


class LaunchRecord(TypedDict, total=False):
    """A unit's most recent launch. It is empty for a run that `crossbeam launch` did not start.

    Attributes:
        launch: The launch's ID.
        backend: The backend's name in the registry.
        handle: Identifies the job to its scheduler.
        output: The path of the job's log file.
    """

    launch: str
    backend: str
    handle: SchedulerHandle
    output: str


class HostReport(TypedDict, total=False):
    """The latest state of one supervisor.

    Attributes:
        launch: The launch's ID.
        state: What the supervisor is doing, or how it ended.
        reason: Why it is waiting, or why it ended.
        step: The last checkpoint step, or tokenized part, when the current attempt started.
        idle: The number of consecutive earlier attempts that did not advance `step`.
        first: Whether `step` has not advanced since the launch's first attempt.
    """

    launch: str
    state: HostState
    reason: str
    step: int | None
    idle: int
    first: bool


def read_launch_record(run_directory: RunDirectory) -> LaunchRecord:
    """Returns the content of `launch.json`, which is empty if the file is missing."""
    return cast(LaunchRecord, run_directory.read_status_file("launch"))


def write_launch_record(run_directory: RunDirectory, launch_record: LaunchRecord) -> None:
    """Replaces `launch.json`."""
    run_directory.write_status_file("launch", launch_record)


def read_host_report(run_directory: RunDirectory, host_name: str, launch_id: str) -> HostReport:
    """Returns one supervisor's report, which is empty if it has made none in this launch."""
    report = cast(HostReport, run_directory.read_status_file(f"host-{host_name}"))
    return report if report.get("launch") == launch_id else {}


def read_host_reports(run_directory: RunDirectory, launch_id: str | None) -> list[HostReport]:
    """Returns the latest report of each supervisor of the launch `launch_id`."""
    reports = [
        cast(HostReport, run_directory.read_status_file(path.stem))
        for path in paths.list_directory(run_directory.path / "logs")
        if path.match("host-*.json")
    ]
    return [report for report in reports if report.get("launch") == launch_id]


def write_host_report(run_directory: RunDirectory, host_name: str, report: HostReport) -> None:
    """Replaces the report of the supervisor on `host_name`."""
    run_directory.write_status_file(f"host-{host_name}", report)


def is_stop_requested(run_directory: RunDirectory, launch_id: str) -> bool:
    """Returns whether `crossbeam stop` has been run on the launch `launch_id`."""
    return run_directory.read_status_file("stop").get("launch") == launch_id


def request_stop(run_directory: RunDirectory, launch_id: str | None) -> None:
    """Asks training to save and stop, and the supervisors of `launch_id` not to restart it."""
    run_directory.write_status_file("stop", {"launch": launch_id, "at": time.time()})


def write_prepare_progress(run_directory: RunDirectory, part_index: int) -> None:
    """Records that `crossbeam prepare` has finished the part `part_index`."""
    run_directory.write_status_file("prepare", {"part": part_index})


def read_progress(run_directory: RunDirectory) -> int | None:
    """Returns the last tokenized part of a `prepare` job, or else the last checkpoint step."""
    return run_directory.read_status_file("prepare").get(
        "part", run_directory.read_last_saved_step()
    )
