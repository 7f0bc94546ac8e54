"""Exclusive write access to a run directory, for the job that trains in it."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock
import jax

from crossbeam.errors import Error, InputError
from crossbeam.runtime import multihost
from crossbeam.storage import metrics_log, paths, tuning_files, verification
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.storage.metrics_log import MetricsLog
from crossbeam.storage.run_directory import LOCK_FILE, RunDirectory

log = logging.getLogger(__name__)

UPLOAD_INTERVAL_SECONDS = 30
LOCAL_STOP_POLL_SECONDS = 0.5
REMOTE_STOP_POLL_SECONDS = 5
# Long enough to outlast the shared lock with which `RunDirectory.has_live_writer` probes.
LOCK_TIMEOUT_SECONDS = 0.2


class RunDirectoryWriter(contextlib.ExitStack):
    """A context manager that writes nothing before `acquire_lock`, and unlocks when it exits.

    Every host has one. The lock is a file lock for a local run, and a lease for a run in a bucket.

    Attributes:
        run_directory: The run that it writes to.
        local_path: Where to write files that grow, such as logs. For a local run it is the run
            directory. An object can't be appended to, so for a run in a bucket it is a temporary
            directory, which `upload_local_files` uploads.
        stop_requested: On the primary host, whether `crossbeam stop` has been run since the lock
            was acquired.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        open_log: Callable[[Path], contextlib.AbstractContextManager[object]],
    ) -> None:
        """Takes `open_log(local_path)`, a context manager that writes this host's log file."""
        super().__init__()
        self.run_directory = run_directory
        self.local_path = Path(os.fspath(run_directory.path))
        self.stop_requested = False
        self._open_log = open_log
        self._is_remote = paths.is_remote(run_directory.path)
        self._has_requested_lock = False
        self._validate_lock: Callable[[], None] | None = None
        self._upload_mutex = threading.Lock()
        self._uploaded_versions: dict[Path, tuple[int, int]] = {}
        # What the primary host has stored, which each checkpoint's metadata refers to.
        self._run_id: str | None = None
        self._asset_manifest: dict[str, str] | None = None
        self._metrics_log: MetricsLog | None = None

    def acquire_lock(self) -> None:
        """Takes the lock and opens the log. All hosts must call it; later calls do nothing.

        Raises:
            InputError: Another process holds the lock, the directory isn't writable, or this host
                doesn't share it with the primary host.
        """
        if self._has_requested_lock:
            return
        self._has_requested_lock = True
        if multihost.is_primary_host():
            is_acquired = self._try_lease() if self._is_remote else self._try_file_lock()
            if not is_acquired:
                raise InputError(f"another process is training in {self.run_directory.path}")
        multihost.all_gather(None)
        if self._is_remote:
            self._create_local_mirror()
        elif not (self.local_path.is_dir() and LOCK_FILE in os.listdir(self.local_path)):
            raise InputError(
                f"rank {jax.process_index()} can't see rank 0's {self.local_path}; "
                "use shared storage"
            )
        self.enter_context(self._open_log(self.local_path))
        if multihost.is_primary_host():
            initial_request = self.run_directory.read_status_file("stop")
            self._run_periodically(
                REMOTE_STOP_POLL_SECONDS if self._is_remote else LOCAL_STOP_POLL_SECONDS,
                functools.partial(self._poll_stop_request, initial_request),
            )

    def raise_if_lock_lost(self) -> None:
        """Raises if the lease has expired, or the locked directory was deleted or moved."""
        if self._validate_lock is not None:
            self._validate_lock()

    def _try_file_lock(self) -> bool:
        """Returns whether it took the file lock, which the kernel releases if this process dies."""
        lock_path = self.local_path / LOCK_FILE
        try:
            self.local_path.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS))
            self._validate_lock = functools.partial(self._validate_lock_file, os.stat(lock_path))
        except filelock.Timeout:
            return False
        except OSError as error:
            # `failures.classify_exception` examines the cause for an outage.
            raise InputError(
                f"can't write to workdir {self.local_path}: {error.strerror}"
            ) from error
        return True

    def _validate_lock_file(self, original_stat: os.stat_result) -> None:
        """Raises Error if the lock file was deleted or replaced since `original_stat`."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self.local_path / LOCK_FILE), original_stat):
                return
        raise Error(
            f"workdir {self.local_path} was deleted or moved while the run was training, "
            "so it has stopped"
        )

    def _try_lease(self) -> bool:
        """Returns whether it took the lease, which expires if this process dies."""
        from crossbeam.storage.lease import Lease, LeaseHeldError  # Slow to import.

        try:
            with paths.translate_storage_errors(self.run_directory.path):
                lease = self.enter_context(Lease(f"{self.run_directory.path}/{LOCK_FILE}"))
        except LeaseHeldError:
            return False
        self._validate_lock = lease.raise_if_lost
        return True

    def _run_periodically(self, interval_seconds: float, task: Callable[[], None]) -> None:
        """Calls `task` from a daemon thread after each interval, until this context exits."""
        exited = threading.Event()

        def repeat_task() -> None:
            while not exited.wait(interval_seconds):
                task()

        threading.Thread(target=repeat_task, name="writer", daemon=True).start()
        self.callback(exited.set)

    def _poll_stop_request(self, initial_request: Mapping[str, object]) -> None:
        """Sets `stop_requested` if logs/stop.json differs from an earlier job's request."""
        with contextlib.suppress(OSError, Error):  # The next poll may succeed.
            if self.run_directory.read_status_file("stop") != initial_request:
                self.stop_requested = True

    def _create_local_mirror(self) -> None:
        """Downloads this host's growing files to a temporary directory, and starts the uploads."""
        self.local_path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="crossbeam-")))
        (self.local_path / "logs").mkdir()
        names = [f"logs/rank_{jax.process_index()}.log"]
        if multihost.is_primary_host():
            names += metrics_log.COPY_FILES
        for name in names:
            content = paths.read_if_exists(self.run_directory.path / name)
            if content is not None:
                file = self.local_path / name
                file.parent.mkdir(exist_ok=True)
                file.write_bytes(content)
                self._uploaded_versions[file] = _get_file_version(file)
        self.callback(self._try_upload)
        self._run_periodically(UPLOAD_INTERVAL_SECONDS, self._try_upload)

    def _try_upload(self) -> None:
        """Uploads, and only warns on failure. The next save raises if the failure persists."""
        try:
            self.upload_local_files()
        except Exception as error:  # Storage clients raise many types.
            log.warning("Couldn't upload logs and metrics: %s", error)

    def upload_local_files(self) -> None:
        """Verifies the lock and, for a run in a bucket, uploads what changed in `local_path`."""
        self.raise_if_lock_lost()
        if not self._is_remote:
            return
        with self._upload_mutex:
            for file in filter(Path.is_file, self.local_path.rglob("*")):
                version = _get_file_version(file)
                if self._uploaded_versions.get(file) != version:
                    destination = self.run_directory.path / file.relative_to(self.local_path)
                    paths.copy_atomically(file, destination)
                    self._uploaded_versions[file] = version

    def write_run_files(self, metadata: CheckpointMetadata, assets: Mapping[str, bytes]) -> None:
        """Stores run.json, config.json, the code and `assets`, for a start from `metadata`."""
        if multihost.is_primary_host():
            self._asset_manifest = self.run_directory.write_run_files(metadata, assets)
            self._run_id = self.run_directory.get_run_id()

    def open_metrics(self, metadata: CheckpointMetadata) -> MetricsLog:
        """Opens metrics.jsonl at `metadata.step`.

        Only the primary host may call it, and only after `write_run_files`.
        """
        if metadata.run_id != self._run_id:  # A branch starts from its parent's metadata.
            metadata = dataclasses.replace(metadata, metrics_checksum=None)
        self._metrics_log = MetricsLog(self.local_path, self.run_directory.path, metadata)
        if self._is_remote:
            # Otherwise a kill between two uploads could leave one copy with new rows, and the other
            # with the rows that the resume discarded.
            self.upload_local_files()
        return self._metrics_log

    def add_file_checksums(self, metadata: CheckpointMetadata) -> None:
        """Sets the fields of `metadata` that cover the files outside its checkpoint."""
        metadata.run_id = self._run_id
        metadata.asset_manifest = self._asset_manifest
        metadata.metrics_checksum = None
        if self._metrics_log is not None:
            metadata.metrics_checksum = self._metrics_log.compute_checksum(metadata.step)

    def repair_files(self) -> None:
        """Repairs the files beside a finished run's checkpoints, as a start that trains would."""
        if not multihost.is_primary_host() or not verification.find_corrupt_files(
            self.run_directory
        ):
            return
        metadata = self.run_directory.read_latest_metadata()
        if metadata is None:
            return
        self.write_run_files(metadata, self.run_directory.read_assets(metadata))
        self.run_directory.write_last_saved_step(max(self.run_directory.list_steps()))
        tuning_files.repair_files(self.run_directory.path)
        self.open_metrics(metadata).close()


def _get_file_version(file: Path) -> tuple[int, int]:
    """Returns the size and the modification time, which show whether a file needs an upload."""
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns
