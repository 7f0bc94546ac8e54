"""The watchdog's decisions, without threads. tests/integration/ has those with real processes."""

import itertools

import jax
import pytest

import crossbeam
from crossbeam.runtime import watchdog


@pytest.mark.parametrize("host_count", [2, 65, 1024])
def test_error_is_not_attributed_to_peer_with_recent_heartbeat(monkeypatch, host_count):
    monkeypatch.setattr(jax, "process_count", lambda: host_count)
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("time.monotonic", itertools.count(step=999).__next__)
    monitor = watchdog.Watchdog(600)
    monitor.silence_s = dict.fromkeys(monitor.silence_s, 2 * monitor.tick_s)
    monitor.exit_process = lambda: None

    try:
        raise crossbeam.Error("a real error")
    except crossbeam.Error as error:
        monitor.coordinate_exit(error)

    assert monitor.job_exit.status == 1
    assert "a real error" in monitor.job_exit.reason
