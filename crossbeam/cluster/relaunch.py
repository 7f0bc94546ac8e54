"""Decides whether a unit needs a job, given what earlier launches left in its workdir.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import os
from collections.abc import Sequence

from etils import epath

from crossbeam import workloads
from crossbeam.cluster import status_files, unit_status
from crossbeam.cluster.backends.base import Backend
from crossbeam.cluster.console import print_status
from crossbeam.cluster.data_paths import exists_locally
from crossbeam.cluster.job import Job
from crossbeam.cluster.sweep import Unit
from crossbeam.data import files
from crossbeam.errors import InputError
from crossbeam.experiment import code_fingerprint, config_diff
from crossbeam.storage import paths
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata, serialize_settings
from crossbeam.storage.checksummed_files import JsonObject
from crossbeam.storage.run_directory import RunDirectory

# A finished run continues if one of these has changed.
STOPPING_SETTINGS = ("steps", "epochs", "tokens", "stop.target")


def needs_submission(
    unit: Unit, job: Job, backend: Backend, allow_change: Sequence[str], can_access_workdir: bool
) -> bool:
    """Returns False, and prints the reason, if the unit is queued, running or finished.

    Args:
        unit: The unit as this launch configures it.
        job: The job that would be submitted for it.
        backend: The connected backend.
        allow_change: The settings that may differ from those of the unit's checkpoint.
        can_access_workdir: If False, only the scheduler knows whether the unit has finished.

    Raises:
        InputError: The workdir contains something other than a run, or a run that `unit` cannot
            resume.
    """
    run_directory = RunDirectory(job.workdir)
    run_directory.validate_run_or_empty()
    handle = backend.find_job(job)
    launch_record = status_files.read_launch_record(run_directory)
    if not launch_record and handle:
        launch_record = {"backend": job.backend, "handle": handle, "launch": ""}
    state = unit_status.get_unit_state(run_directory, launch_record)
    if state in unit_status.ACTIVE_STATES:
        print_status(f"{unit.name}: {state}, so not resubmitted")
        return False
    if state == "finished" and not can_access_workdir:
        remedy = backend.describe_job_deletion(job)
        print_status(f"{unit.name}: finished, so skipped; to launch it again, {remedy}")
        return False
    stored = run_directory.load_latest_intact(lambda metadata: metadata)
    if stored and _is_up_to_date(unit, stored, backend, allow_change):
        print_status(f"{unit.name}: finished, so skipped")
        return False
    return True


def _is_up_to_date(
    unit: Unit, stored: CheckpointMetadata, backend: Backend, allow_change: Sequence[str]
) -> bool:
    """Returns whether `stored` is the final checkpoint of the unit as it is configured now.

    Raises:
        InputError: Resuming would fail, because of a change that is not in `allow_change`.
    """
    try:
        current = _compute_current_metadata(unit, stored, backend)
        changes = config_diff.diff_configs(stored, current, allow_change)
    except InputError as error:
        raise InputError(f"{unit.name}: {error}") from None
    if changes or not stored.finished:
        return False
    return all(current.settings[name] == stored.settings[name] for name in STOPPING_SETTINGS)


def _compute_current_metadata(
    unit: Unit, stored: CheckpointMetadata, backend: Backend
) -> CheckpointMetadata:
    """Returns the settings, code and data fingerprint that the unit's job would compute."""
    from crossbeam.experiment import assembly  # Slow to import.

    workload = workloads.resolve_workload(unit.config, RunDirectory(unit.workdir))
    current = CheckpointMetadata(
        serialize_settings(workload.config),
        stored.data_fingerprint,
        code_sources=code_fingerprint.compute_fingerprint(workload.config),
    )
    train_paths = files.parse_paths(unit.config.data.train)
    is_local = not any(map(paths.is_remote, train_paths))
    if is_local and (backend.shares_filesystem or all(map(exists_locally, train_paths))):
        current.data_fingerprint = assembly.load_training_data(workload).fingerprint
        return current
    # Only the job should read remote data, so the launcher compares names and modification times.
    if workload.config.data.train != stored.settings["data.train"]:
        changed_paths = list(train_paths)
    else:
        changed_paths = _find_changed_bucket_files(train_paths, stored, unit.workdir)
    if changed_paths:
        file_hashes = stored.data_fingerprint["files"] | dict.fromkeys(changed_paths)
        current.data_fingerprint = {"content": None, "files": file_hashes}
    return current


def _find_changed_bucket_files(
    train_paths: Sequence[str], stored: CheckpointMetadata, workdir: epath.Path
) -> list[str]:
    """Returns the training files in buckets that were written or deleted since the run started."""
    bucket_prefixes = tuple(paths.BUCKET_PROTOCOLS)
    bucket_paths = [path for path in train_paths if path.startswith(bucket_prefixes)]
    data_files = [file for path in bucket_paths for file in _list_files(path)]
    existing_paths = set(data_files)
    for file in data_files:
        existing_paths.update(map(str, epath.Path(file).parents))
    deleted_paths = [
        path
        for path in stored.data_fingerprint["files"]
        if path.startswith(bucket_prefixes) and path not in existing_paths
    ]
    return _select_files_newer_than(data_files, workdir / "run.json") + deleted_paths


def _list_files(pattern: str) -> list[str]:
    """Returns the data files that match `pattern`, or are in a directory that matches it."""
    data_files = []
    for match in files.find_matches(pattern):
        data_files.extend(files.list_data_files(match) if files.is_directory(match) else [match])
    return data_files


def _select_files_newer_than(bucket_files: Sequence[str], reference: epath.Path) -> list[str]:
    """Returns the `bucket_files` that were written after the file `reference`."""
    if not bucket_files:
        return []
    if paths.is_remote(reference):
        reference_time = paths.get_modification_time(reference)
    else:
        reference_time = os.path.getmtime(reference)
    write_times = {}  # One listing for each directory replaces one request for each file.
    for directory in set(map(os.path.dirname, bucket_files)):
        for entry in paths.get_filesystem(directory).ls(directory, detail=True):
            write_times[entry["name"]] = _get_write_time(entry)
    return [file for file in bucket_files if write_times[file.partition("://")[2]] > reference_time]


def _get_write_time(entry: JsonObject) -> int:
    """Returns the time at which an entry of an fsspec listing was written, in Unix seconds."""
    if entry.get("LastModified"):
        return int(entry["LastModified"].timestamp())
    # A Cloud Storage object's generation is its write time in microseconds.
    return int(entry.get("generation", 0)) // 10**6
