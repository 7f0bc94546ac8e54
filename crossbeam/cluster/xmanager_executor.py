"""An XManager executor that submits jobs through crossbeam's backends.

XManager's built-in executors mistranslate current accelerators, and do not restart jobs.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import asyncio
import dataclasses

from xmanager import xm, xm_local
from xmanager.xm_local import handles
from xmanager.xm_local.experiment import LocalExperimentUnit
from xmanager.xm_local.status import LocalWorkUnitStatus, LocalWorkUnitStatusEnum

from crossbeam.cluster import status_files, unit_status, xmanager_adapter
from crossbeam.cluster.backends.base import Backend
from crossbeam.cluster.console import print_status
from crossbeam.cluster.job import Job
from crossbeam.cluster.launcher import LaunchPlan
from crossbeam.cluster.status_files import LaunchRecord
from crossbeam.cluster.unit_status import ACTIVE_STATES, UnitState
from crossbeam.storage.run_directory import RunDirectory

XMANAGER_STATUS_BY_STATE = {
    "queued": LocalWorkUnitStatusEnum.RUNNING,
    "running": LocalWorkUnitStatusEnum.RUNNING,
    "finished": LocalWorkUnitStatusEnum.COMPLETED,
    "failed": LocalWorkUnitStatusEnum.FAILED,
    "stopped": LocalWorkUnitStatusEnum.CANCELLED,
    "interrupted": LocalWorkUnitStatusEnum.CANCELLED,
}


class JobHandle(handles.ExecutionHandle):
    """A submitted job. XManager's work unit calls its `get_status`, `wait` and `stop`."""

    def __init__(
        self,
        unit_name: str,
        job: Job,
        backend: Backend,
        launch_record: LaunchRecord,
        poll_interval_s: float,
    ) -> None:
        self.unit_name = unit_name
        self.poll_interval_s = poll_interval_s
        self._job = job
        self._backend = backend
        self._launch_record = launch_record
        self._run_directory = RunDirectory(job.workdir)

    def get_state(self) -> UnitState:
        """Returns the unit's state, corrected by `is_job_active` if the backend runs the job."""
        is_active = self._backend.is_job_active(self._job)
        state = unit_status.get_unit_state(self._run_directory, self._launch_record)
        if is_active is None or is_active == (state in ACTIVE_STATES):
            return state
        # Either the supervisor has yet to exit, or it exited without writing its last report.
        return "running" if is_active else "failed"

    def has_ended(self) -> bool:
        """Returns whether the job is neither queued nor running."""
        return not self._backend.is_job_active(self._job) and self.get_state() not in ACTIVE_STATES

    def describe_failure(self) -> str:
        """Returns a message with the reason for the job's failure, and the location of its log."""
        reason = self._get_state_reason("failed") or "no report"
        return f"{self.unit_name} failed ({reason}); see {self._launch_record['handle']['log']}"

    def get_status(self) -> LocalWorkUnitStatus:
        """Returns the unit's state as an XManager status, whose message is crossbeam's state."""
        state = self.get_state()
        reason = self._get_state_reason(state)
        message = f"{state}: {reason}" if reason else state
        return LocalWorkUnitStatus(XMANAGER_STATUS_BY_STATE[state], message)

    async def wait(self) -> None:
        """Waits until the job has ended.

        Raises:
            RuntimeError: It did not finish. XManager converts this to ExperimentUnitFailedError.
        """
        while not await asyncio.to_thread(self.has_ended):
            await asyncio.sleep(self.poll_interval_s)
        state = self.get_state()
        if state == "failed":
            raise RuntimeError(self.describe_failure())
        if state != "finished":
            raise RuntimeError(f"{self.unit_name} was {state}")

    def stop(self) -> None:
        """Stops the job, and blocks until it has saved a checkpoint."""
        unit_status.stop_units(self._run_directory.path)

    def _get_state_reason(self, state: UnitState) -> str:
        return unit_status.get_state_reason(self._run_directory, self._launch_record, state)


@dataclasses.dataclass
class BackendExecutor(xm.Executor):
    """The executor of one `xm.Job`, which submits `job` to the backend of `plan`."""

    plan: LaunchPlan
    unit_name: str
    job: Job
    handle: JobHandle | None = None  # None until the job is submitted.

    Spec = xm_local.Local.Spec

    @property
    def requirements(self) -> xm.JobRequirements:
        """The resources of each host."""
        return self.plan.backend.requirements

    def submit_job(self) -> JobHandle:
        """Submits the job and writes its launch record. Later calls return the same handle."""
        if self.handle is not None:
            return self.handle
        backend = self.plan.backend
        scheduler_handle = backend.submit_job(self.job, self.plan.image)
        launch_record: LaunchRecord = {
            "launch": self.job.launch_id,
            "backend": self.job.backend,
            "handle": scheduler_handle,
            "output": backend.get_log_path(self.job),
        }
        if self.plan.can_access_workdir:
            status_files.write_launch_record(RunDirectory(self.job.workdir), launch_record)
        print_status(f"{self.unit_name}: launched; its log: {scheduler_handle['log']}")
        poll_interval_s = backend.get_poll_interval(len(self.plan.planned_units))
        self.handle = JobHandle(self.unit_name, self.job, backend, launch_record, poll_interval_s)
        return self.handle

    @classmethod
    async def launch(
        cls, local_experiment_unit: LocalExperimentUnit, job_group: xm.JobGroup
    ) -> list[JobHandle]:
        """Submits the jobs in `job_group` that have this type of executor. XManager calls this."""
        job_handles = [
            job.executor.submit_job()
            for job in xm.job_operators.flatten_jobs(job_group)
            if isinstance(job.executor, cls)
        ]
        xmanager_adapter.attach_handles(local_experiment_unit, job_handles)
        return job_handles
