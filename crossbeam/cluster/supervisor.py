"""The entry point of every job: runs a crossbeam command, and restarts it while it makes progress.

Usage: `python -m crossbeam.cluster.supervisor JOB_JSON`.

The exit status is 0 if the command finished or was stopped, and 1 or 2 if it failed. It is 75 if
the scheduler should run the job again, for example after a SIGTERM.

This module must not import JAX, XManager or a cloud client, which a job may lack or not need.
"""

import contextlib
import functools
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from crossbeam.cluster import job_log, snapshot_archive, status_files
from crossbeam.cluster.backends.base import STRAGGLER_TIMEOUT_S, Process
from crossbeam.cluster.backends.registry import load_backend_class
from crossbeam.cluster.console import print_status
from crossbeam.cluster.job import Job
from crossbeam.cluster.status_files import HostReport, HostState
from crossbeam.errors import Error, InputError, Stopped
from crossbeam.storage import divergence, outages
from crossbeam.storage.run_directory import RunDirectory

MAX_IDLE_RESTARTS = 3  # The limit on consecutive restarts that save no new checkpoint.
PROCESS_POLL_INTERVAL_S = 0.05
STOP_POLL_INTERVAL_S = 5
OUTAGE_RETRY_INTERVAL_S = 10
OUTAGE_TIMEOUT_S = 3600  # After this long without storage, the job releases its machines.


class Supervisor:
    """Runs one job's command on one host, and applies the restart policy of all backends.

    Creating a supervisor installs its SIGTERM handler.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.backend = load_backend_class(job.backend)
        self.run_directory = RunDirectory(job.workdir)
        self.host_name = get_host_name()
        self._initial_parent_pid = os.getppid()
        self._is_terminating = False  # True after a SIGTERM, or the loss of the launcher.
        self._outage_deadline: float | None = None
        self._has_reached_storage = False
        signal.signal(signal.SIGTERM, self._handle_sigterm)

    def run_with_retries(self, open_log: Callable[[], None]) -> int:
        """Calls `open_log` and `run_command`, again after each storage outage.

        Such a retry does not count as a restart.

        Returns:
            The supervisor's exit status.
        """
        while True:
            try:
                with outages.detect_outage(self.run_directory.path):
                    open_log()
                    return self.run_command(*prepare_command(self.job))
            except Stopped as outage:
                print_status(f"crossbeam: {outage}")
            if self._outage_deadline is None:
                self._outage_deadline = time.monotonic() + OUTAGE_TIMEOUT_S
            if not self._is_terminating:
                time.sleep(OUTAGE_RETRY_INTERVAL_S)
            if self._is_terminating:
                return Stopped.status
            if time.monotonic() > self._outage_deadline:
                # The restart count is in the run directory, so nothing else would limit requeues.
                if not self._has_reached_storage:
                    return Error.status
                self.backend.requeue_job()
                return Stopped.status

    def run_command(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        """Runs `argv` until it finishes, fails or is stopped, or the job must be rescheduled.

        Returns:
            The supervisor's exit status.
        """
        if self._read_report().get("state") == "failed":
            return Error.status  # Some schedulers, such as Vertex, restart a worker that failed.
        while not self._is_stop_requested():
            if self.job.host_count > 1 and self._has_any_host_finished():
                return 0
            if not self._wait_for_peers():
                break
            # The count is stored before the attempt, because a kill leaves no time after it.
            progress = self._count_idle_attempts()
            if _exceeds_restart_limit(progress):
                reason = f"{MAX_IDLE_RESTARTS} restarts in a row made no progress"
                self.report_state("failed", {"reason": reason})
                return Error.status
            self.report_state("running", progress)
            exit_status = self.run_attempt(argv, env)
            if exit_status != Stopped.status:
                reason = self._describe_exit_status(exit_status)
                self.report_state("finished" if exit_status == 0 else "failed", {"reason": reason})
                return exit_status
            if self._is_stop_requested():
                break
            self.report_state("interrupted", progress)
            if not self._prepare_restart():
                return Stopped.status
        if not self._is_stop_requested():
            print_status("crossbeam: not all hosts joined the rendezvous; releasing this host")
            return Stopped.status
        self.report_state("stopped")
        return 0

    def run_attempt(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        """Runs `argv` once, and returns the combined exit status of this host's processes."""
        if self.job.command == "train":
            processes = self.backend.start_training(self.job, argv, env)
        else:
            processes = [subprocess.Popen(argv, env=env)]
        must_forward_sigterm = self.backend.should_forward_sigterm(self.job)
        next_stop_check = time.monotonic() + STOP_POLL_INTERVAL_S
        kill_deadline = math.inf
        while True:
            exit_statuses = [process.poll() for process in processes]
            if None not in exit_statuses:
                return _combine_exit_statuses(exit_statuses)
            time.sleep(PROCESS_POLL_INTERVAL_S)
            if self.backend.is_orphaned(self._initial_parent_pid):
                self._is_terminating = True
            if self._is_terminating and must_forward_sigterm:
                must_forward_sigterm = False
                _terminate_processes(processes)
            if time.monotonic() > next_stop_check:
                next_stop_check = time.monotonic() + STOP_POLL_INTERVAL_S
                if self._has_unobserved_stop_request():
                    _terminate_processes(processes)
            if any(exit_statuses):  # One process has failed, so its peers should exit soon.
                kill_deadline = min(kill_deadline, time.monotonic() + STRAGGLER_TIMEOUT_S)
            if time.monotonic() > kill_deadline:
                for process in processes:
                    process.kill()

    def report_state(self, state: HostState, details: HostReport | None = None) -> None:
        """Writes this host's report, with the further keys in `details`, and logs the state."""
        report: HostReport = {"launch": self.job.launch_id, "state": state}
        report.update(details or {})
        status_files.write_host_report(self.run_directory, self.host_name, report)
        self._outage_deadline = None
        self._has_reached_storage = True
        suffix = f" ({report['reason']})" if state == "failed" else ""
        print_status(f"crossbeam: {state}{suffix}")

    def _read_report(self) -> HostReport:
        return status_files.read_host_report(self.run_directory, self.host_name, self.job.launch_id)

    def _handle_sigterm(self, *_: object) -> None:
        if self._is_terminating:
            return
        self._is_terminating = True
        self.backend.handle_sigterm(self._is_stop_requested)

    def _is_stop_requested(self) -> bool:
        with contextlib.suppress(Error, OSError):  # Unreachable storage must not end the job.
            return status_files.is_stop_requested(self.run_directory, self.job.launch_id)
        return False

    def _has_unobserved_stop_request(self) -> bool:
        """Returns whether a stop was requested while no training process is watching for one."""
        # Training stops by itself once it has locked the workdir, but not while it awaits peers.
        with contextlib.suppress(Error, OSError), outages.detect_outage():
            return self._is_stop_requested() and not self.run_directory.has_live_writer()
        return False

    def _has_any_host_finished(self) -> bool:
        reports = status_files.read_host_reports(self.run_directory, self.job.launch_id)
        return any(report["state"] == "finished" for report in reports)

    def _wait_for_peers(self) -> bool:
        """Returns whether all the job's hosts are running."""

        def report_waiting() -> None:
            report = self._read_report()  # Its restart count must survive the wait.
            report.update(
                {"launch": self.job.launch_id, "state": "waiting", "reason": "not all hosts are up"}
            )
            status_files.write_host_report(self.run_directory, self.host_name, report)

        return self.backend.wait_for_peers(self.job, report_waiting, lambda: self._is_terminating)

    def _count_idle_attempts(self) -> HostReport:
        """Counts consecutive attempts without progress, as the keys `step`, `idle` and `first`."""
        previous = self._read_report()
        step = status_files.read_progress(self.run_directory)
        if "idle" not in previous:
            return {"step": step, "idle": 0, "first": True}
        if previous["step"] != step:
            return {"step": step, "idle": 0, "first": False}
        return {"step": step, "idle": previous["idle"] + 1, "first": previous.get("first", False)}

    def _describe_exit_status(self, exit_status: int) -> str:
        """Returns the reason that `crossbeam status` shows for the command's `exit_status`."""
        if exit_status == Error.status:
            diverged = divergence.read_divergence(self.run_directory)
            if diverged:
                return str(diverged)
        return f"exit status {exit_status}"

    def _prepare_restart(self) -> bool:
        """Returns True if this process restarts the command, or False if the scheduler must."""
        if not self.backend.restarts_in_process:
            # After a SIGTERM, the scheduler requeues a preempted job itself, and a cancelled job
            # must stay cancelled.
            if not self._is_terminating:
                self.backend.requeue_job()
            return False
        if self.job.host_count > 1 and not self._is_terminating:
            time.sleep(self.backend.peer_exit_delay_s)
        return not self._is_terminating


def _exceeds_restart_limit(progress: HostReport) -> bool:
    # The launch's first attempt is not a restart, so it does not count against the limit.
    idle_restart_count = progress["idle"] - 1 if progress["first"] else progress["idle"]
    return idle_restart_count >= MAX_IDLE_RESTARTS


def _terminate_processes(processes: Sequence[Process]) -> None:
    for process in processes:
        process.terminate()


def _combine_exit_statuses(exit_statuses: Sequence[int | None]) -> int:
    """Returns one exit status for all processes. 2 and 1 take precedence over other failures.

    Any other failure, such as a signal, becomes 75.
    """
    for permanent_status in InputError.status, Error.status:
        if permanent_status in exit_statuses:
            return permanent_status
    return Stopped.status if any(exit_statuses) else 0


def get_host_name() -> str:
    """Returns a name that is unique among a job's supervisors, and unchanged by a restart.

    It concatenates whichever of the standard rank variables are set, whatever the backend.
    """
    task = json.loads(os.environ.get("CLUSTER_SPEC", "{}")).get("task", {})
    parts = [
        task.get("type", ""),
        task.get("index", ""),
        os.environ.get("JOB_COMPLETION_INDEX", ""),
        os.environ.get("TPU_WORKER_ID", ""),
    ]
    return "".join(map(str, parts)) or "0"


def _get_log_name(host_name: str) -> str:
    """Returns `job.log` for the first host, all of whose indices are zero."""
    is_first_host = not host_name.removeprefix("workerpool").strip("0")
    return "job.log" if is_first_host else f"job-{host_name}.log"


def prepare_command(job: Job) -> tuple[list[str], dict[str, str]]:
    """Returns the job's command line and environment.

    If the job has a snapshot, this also unpacks it and changes the working directory into it.
    """
    env = os.environ | job.env
    config = job.config
    flags = job.flags
    if job.snapshot:
        snapshot_root = snapshot_archive.unpack_snapshot(job.snapshot)
        config = str(snapshot_root / job.config)
        flags = _apply_data_overrides(job, snapshot_root)
        import_paths = [str(snapshot_root / directory) for directory in job.snapshot["imports"]]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*import_paths, env.get("PYTHONPATH")]))
        if job.snapshot["folder"]:
            working_directory = snapshot_root / job.snapshot["folder"]
            working_directory.mkdir(parents=True, exist_ok=True)
            os.chdir(working_directory)
    workdir = job.target_workdir or job.workdir
    args = [job.command, f"--config={config}", f"--workdir={workdir}", *flags]
    return [sys.executable, "-m", "crossbeam", *args], env


def _apply_data_overrides(job: Job, snapshot_root: Path) -> list[str]:
    """Returns `job.flags`, with `job.data_overrides` in place of the flags for those settings."""
    replaced_prefixes = tuple(f"--config.{name}=" for name in job.data_overrides)
    flags = [flag for flag in job.flags if not flag.startswith(replaced_prefixes)]
    for name, template in job.data_overrides.items():
        value = template.replace(snapshot_archive.ROOT_PLACEHOLDER, str(snapshot_root))
        flags.append(f"--config.{name}={value}")
    return flags


def main() -> None:
    """Supervises the job whose JSON is the first command-line argument, and exits."""
    supervisor = Supervisor(Job.from_json(sys.argv[1]))
    with contextlib.ExitStack() as stack:

        @functools.cache  # Exceptions are not cached, so this runs until it first succeeds.
        def open_log() -> None:
            if supervisor.backend.shares_filesystem:
                return  # The scheduler already redirects the output to the log file.
            log_path = supervisor.run_directory.path / "logs" / _get_log_name(supervisor.host_name)
            stack.enter_context(job_log.copy_output_to(log_path))

        try:
            exit_status = supervisor.run_with_retries(open_log)
        except InputError as error:
            supervisor.report_state("failed", {"reason": str(error)})
            exit_status = error.status
    sys.exit(exit_status)


if __name__ == "__main__":
    main()
