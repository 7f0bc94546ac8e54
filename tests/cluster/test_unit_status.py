"""A unit's state, from status files with the keys that earlier versions wrote."""

from unittest import mock

import pytest

from crossbeam.cluster.backends.registry import load_backend_class
from crossbeam.cluster.unit_status import describe_units
from crossbeam.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("backend", "scheduler_state", "host_state", "stop_requested", "expected"),
    [
        ("local", "queued", None, False, "queued"),
        ("local", "queued", "running", False, "running"),
        ("slurm", "queued", "running", False, "queued"),
        ("slurm", "queued", None, True, "stopped"),
        ("slurm", "running", "running", True, "running"),
        ("slurm", "running", "finished", False, "finished"),
        ("slurm", "ended", "running", False, "interrupted"),
        ("slurm", "failed", "running", False, "failed"),
        ("kubernetes", "running", "waiting", False, "queued"),
        ("kubernetes", "succeeded", None, False, "finished"),
        ("vertex", "running", "failed", False, "failed"),
    ],
)
def test_state_combines_scheduler_host_report_and_stop_request(
    tmp_path, monkeypatch, backend, scheduler_state, host_state, stop_requested, expected
):
    backend_class = load_backend_class(backend)
    monkeypatch.setattr(backend_class, "get_job_state", mock.Mock(return_value=scheduler_state))
    monkeypatch.setattr(backend_class, "get_queue_reason", mock.Mock(return_value=""))
    run_directory = RunDirectory(tmp_path)
    run_directory.write_status_file("launch", {"launch": "1", "backend": backend, "handle": {}})
    if host_state:
        run_directory.write_status_file(
            "host-0", {"launch": "1", "state": host_state, "reason": ""}
        )
    if stop_requested:
        run_directory.write_status_file("stop", {"launch": "1", "at": 0})
    (unit,) = describe_units(tmp_path)
    assert unit["state"] == expected
