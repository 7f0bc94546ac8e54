"""Before training starts, the watchdog distinguishes a stalled read from a slow one."""

import time

import pytest

from crossbeam.runtime import watchdog

TIMEOUT_SECONDS = 0.2


@pytest.fixture
def hang_reports(monkeypatch):
    """The reasons for which the watchdog would have ended the job."""
    reports = []
    monkeypatch.setattr(watchdog.Watchdog, "report_hang", lambda _, reason: reports.append(reason))
    return reports


def wait_for_report(hang_reports):
    deadline = time.monotonic() + 20
    while not hang_reports and time.monotonic() < deadline:
        time.sleep(0.2)


def read_example():
    time.sleep(0.1)


def read_examples_slowly():
    for _ in range(25):
        read_example()


def test_stalled_read_is_reported_as_a_hang(hang_reports):
    with watchdog.run_watchdog(TIMEOUT_SECONDS):
        wait_for_report(hang_reports)
    assert "reading the data" in "".join(hang_reports)


def test_slow_read_is_not_reported(hang_reports):
    with watchdog.run_watchdog(TIMEOUT_SECONDS):
        read_examples_slowly()
    assert hang_reports == []
