"""The watchdog in real processes: lost peers, blocked data sources and slow work."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from support import ROOT
from support.processes import finish_hosts, finish_process, run_command, start_hosts
from support.runs import wait_for_step
from support.tiny_configs import build_toy_train_args

from crossbeam.analysis.inspection import describe_run

SLEEPING_WORKLOADS = """
import time
class BlockedWorkload(RegressionWorkload):
    def transform(self, example, rng, training):
        if training and example["index"] == 11:
            time.sleep(1000)
        return example
class SlowWorkload(RegressionWorkload):
    def evaluate(self, model, example):
        if example["index"] == 1:
            time.sleep(2.5)
        return {"loss": 1.0}
    def loss(self, model, batch):
        time.sleep(2)
        return super().loss(model, batch)
"""


@pytest.mark.parametrize("lost_rank", [0, 1])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_lost_peer_ends_job_with_stacks_and_status_75(tmp_path, lost_rank, signal_number):
    args = build_toy_train_args(tmp_path, steps=10**7, eval_every=0, hang_timeout=4)
    processes = start_hosts(*args)
    try:
        wait_for_step(tmp_path / "run", 5, *processes)
        processes[lost_rank].send_signal(signal_number)
        _, stderr = finish_process(processes[1 - lost_rank], 75, timeout=40)
    finally:
        processes[lost_rank].kill()

    assert re.search(r'File ".*crossbeam/.*", line', stderr)
    accepted_reasons = [f"rank {lost_rank} is dead or frozen"]
    if lost_rank == 0:  # JAX may abort first, since rank 0 runs the coordination service.
        accepted_reasons.append("contact with rank 0")
    assert any(reason in stderr for reason in accepted_reasons), stderr


def test_blocked_data_source_ends_job_with_its_stack(tmp_path):
    args = build_toy_train_args(tmp_path, "BlockedWorkload", SLEEPING_WORKLOADS, hang_timeout=1)
    _, stderr = run_command(*args, status=75)
    assert "waiting for data" in stderr
    assert "in transform" in stderr


@pytest.mark.slow
def test_slow_trace_or_evaluation_is_not_a_hang_on_any_host(tmp_path):
    args = build_toy_train_args(tmp_path, "SlowWorkload", SLEEPING_WORKLOADS, hang_timeout=1.5)
    finish_hosts(start_hosts(*args))
    assert describe_run(tmp_path / "run")["finished"]


@pytest.mark.slow
@pytest.mark.usefixtures("default_xla_flags")
def test_run_with_injected_faults_matches_uninterrupted_run():
    command = [sys.executable, "-m", "benchmarks.chaos", "--faults=4"]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    assert len(report["faults"]) == 4
    assert report["runs_that_differ"] == 0
