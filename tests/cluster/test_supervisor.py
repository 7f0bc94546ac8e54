"""The supervisor's restart policy, with the command's attempts replaced by mocks."""

import contextlib
import errno
import itertools
import sys
from unittest import mock

import pytest
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam.cluster import status_files, supervisor, unit_status
from crossbeam.cluster.backends.slurm import SlurmBackend
from crossbeam.cluster.job import Job
from crossbeam.cluster.supervisor import Supervisor
from crossbeam.storage import paths
from crossbeam.storage.run_directory import RunDirectory

OUTAGE = OSError(errno.EHOSTUNREACH, "No route to host")


@pytest.fixture(autouse=True)
def patched_supervisor_module(monkeypatch):
    monkeypatch.setattr(supervisor, "signal", mock.Mock())  # This keeps pytest's SIGTERM handler.
    monkeypatch.setattr(supervisor, "OUTAGE_RETRY_INTERVAL_S", 0)


@pytest.fixture
def run_attempt(monkeypatch):
    """A mock of `Supervisor.run_attempt`, which by default succeeds."""
    run_attempt = mock.Mock(return_value=0)
    monkeypatch.setattr(Supervisor, "run_attempt", run_attempt)
    return run_attempt


def create_job(workdir, backend="vertex"):
    return Job(launch_id="1", backend=backend, workdir=str(workdir), config="", flags=[])


def supervise_job(workdir, backend="vertex"):
    """Runs a new supervisor in this process, and returns its exit status."""
    return Supervisor(create_job(workdir, backend)).run_with_retries(open_log=lambda: None)


def run_main(workdir, monkeypatch):
    """Runs the supervisor's entry point, and returns its exit status."""
    monkeypatch.setattr(sys, "argv", ["supervisor", create_job(workdir).to_json()])
    with pytest.raises(SystemExit) as exception_info:
        supervisor.main()
    return exception_info.value.code


def test_job_fails_after_three_restarts_without_progress(tmp_path, run_attempt):
    run_attempt.return_value = 75
    assert supervise_job(tmp_path) == 1
    assert run_attempt.call_count == 4


def test_progress_resets_the_restart_count(tmp_path, run_attempt):
    def make_progress_on_third_attempt(*_):
        if run_attempt.call_count == 3:
            status_files.write_prepare_progress(RunDirectory(tmp_path), 0)
        return 75

    run_attempt.side_effect = make_progress_on_third_attempt
    assert supervise_job(tmp_path) == 1
    assert run_attempt.call_count == 6


def test_failed_job_is_not_run_again_when_the_scheduler_restarts_it(tmp_path, run_attempt):
    run_attempt.return_value = 2
    assert supervise_job(tmp_path) == 2
    assert supervise_job(tmp_path) == 1
    assert run_attempt.call_count == 1


def test_slurm_job_is_requeued_instead_of_restarted(tmp_path, monkeypatch, run_attempt):
    requeue_job = mock.Mock()
    monkeypatch.setattr(SlurmBackend, "requeue_job", requeue_job)
    run_attempt.return_value = 75
    assert supervise_job(tmp_path, backend="slurm") == 75
    assert run_attempt.call_count == 1
    requeue_job.assert_called_once_with()


def test_divergence_is_reported_and_not_restarted(tmp_path, run_attempt):
    def train_until_divergence(*_):
        with pytest.raises(crossbeam.Error) as exception_info:
            crossbeam.train(make_toy_config(eval_every=5, stop__floor=0.1), tmp_path)
        return exception_info.value.status

    run_attempt.side_effect = train_until_divergence
    assert supervise_job(tmp_path) == 1
    assert run_attempt.call_count == 1
    reason = unit_status.get_state_reason(RunDirectory(tmp_path), {"launch": "1"}, "failed")
    assert reason.startswith("diverged at step 5: ")


def test_report_is_retried_during_storage_outage(tmp_path, monkeypatch, run_attempt):
    write_status_file = mock.Mock(wraps=RunDirectory(tmp_path).write_status_file)
    write_status_file.side_effect = itertools.chain([OUTAGE] * 5, itertools.repeat(mock.DEFAULT))
    monkeypatch.setattr(RunDirectory, "write_status_file", write_status_file)
    monkeypatch.setattr(supervisor.job_log, "copy_output_to", lambda _: contextlib.nullcontext())
    assert run_main(tmp_path, monkeypatch) == 0


def test_opening_the_log_is_retried_during_storage_outage(tmp_path, monkeypatch, run_attempt):
    make_directory = mock.Mock(wraps=paths.make_parent_directory)
    make_directory.side_effect = itertools.chain([OUTAGE] * 2, itertools.repeat(mock.DEFAULT))
    monkeypatch.setattr(paths, "make_parent_directory", make_directory)
    assert run_main(tmp_path, monkeypatch) == 0
    assert (tmp_path / "logs").is_dir()


@pytest.mark.parametrize(("successful_write_count", "expected_status"), [(0, 1), (1, 75)])
def test_outage_timeout_requeues_only_if_storage_was_ever_reached(
    tmp_path, monkeypatch, run_attempt, successful_write_count, expected_status
):
    results = itertools.chain([None] * successful_write_count, itertools.repeat(OUTAGE))
    monkeypatch.setattr(RunDirectory, "write_status_file", mock.Mock(side_effect=results))
    monkeypatch.setattr(supervisor, "OUTAGE_TIMEOUT_S", 0)
    run_attempt.return_value = 75
    assert supervise_job(tmp_path) == expected_status
