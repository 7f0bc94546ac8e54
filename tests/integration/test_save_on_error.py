"""An exception from the workload saves a checkpoint before it ends the run, on every host."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT
from support.processes import find_free_port, finish_hosts, finish_process, start_hosts
from support.runs import read_metrics, read_training_result
from support.tiny_configs import build_toy_train_args

from crossbeam.analysis.inspection import describe_run

FAILING_TRANSFORM_SOURCE = """
import os
class FailingTransform(RegressionWorkload):
    def train_data(self):
        return PointSource(200)
    def transform(self, example, rng, training):
        split = "train" if training else "eval"
        if os.environ.get("INVALID_EXAMPLE") == f"{split} {example['index']:.0f}":
            raise crossbeam.InputError("a bad example")
        return example
"""


def run_training(directory, host_count, invalid_example="", expected_status=0):
    directory.mkdir(exist_ok=True)
    args = build_toy_train_args(
        directory, "FailingTransform", FAILING_TRANSFORM_SOURCE, steps=25, eval_every=20
    )
    processes = start_hosts(*args, count=host_count, env={"INVALID_EXAMPLE": invalid_example})
    finish_hosts(processes, expected_status)
    return directory / "run"


@pytest.mark.parametrize(
    ("invalid_example", "host_count"), [("train 7", 1), ("eval 12", 1), ("train 7", 2)]
)
def test_resume_after_an_invalid_example_loses_no_step(tmp_path, invalid_example, host_count):
    workdir = run_training(tmp_path / "failed", host_count, invalid_example, expected_status=2)
    assert describe_run(workdir)["step"] >= max(1, read_metrics(workdir)[-1]["step"])
    run_training(tmp_path / "failed", host_count)
    uninterrupted_workdir = run_training(tmp_path / "uninterrupted", host_count)
    assert read_training_result(workdir) == read_training_result(uninterrupted_workdir)


TWO_HOST_SCRIPT = """
import json, sys, jax, crossbeam
from support.toy_workloads import OnPolicyWorkload, PointSource, RegressionWorkload, make_toy_config
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.training import prepare_process

class CorruptSource(PointSource):
    def __getitem__(self, index):
        if index == 11:
            raise ValueError("example 11 is corrupt")
        return super().__getitem__(index)

class FailingEvalData(RegressionWorkload):
    def eval_data(self):
        return CorruptSource(13)

class FailingEvaluate(OnPolicyWorkload):
    def evaluate(self, model, example):
        if example["index"] == 11:
            raise crossbeam.InputError("example 11 is corrupt")
        return {"loss": 1.0}

class FailingPrepare(RegressionWorkload):
    call_count = 0
    def prepare(self, model, examples):
        self.call_count += 1
        if self.call_count == 4 and jax.process_index() == 1:
            raise ConnectionResetError(104, "example 11 is corrupt")
        return examples

prepare_process(sys.argv[1], 2, int(sys.argv[2]))
for workload in FailingEvalData, FailingEvaluate, FailingPrepare:
    try:
        crossbeam.train(make_toy_config(workload, eval_every=3), workload.__name__)
    except Exception as error:
        steps = RunDirectory(workload.__name__).list_steps()
        print(json.dumps([steps, getattr(error, "status", 1), str(error)]), flush=True)
"""


@pytest.mark.slow
def test_two_hosts_save_before_an_error_in_evaluation_or_prepare_ends_them(tmp_path):
    (tmp_path / "job.py").write_text(TWO_HOST_SCRIPT)
    coordinator = f"127.0.0.1:{find_free_port()}"
    search_path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    processes = [
        subprocess.Popen(
            [sys.executable, "job.py", coordinator, str(rank)],
            cwd=tmp_path,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": search_path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        outputs = [finish_process(process)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:
        results = [json.loads(line) for line in output.splitlines() if line.startswith("[[")]
        assert [(steps, status) for steps, status, _ in results] == [([3], 1), ([3], 2), ([3], 75)]
        assert all("example 11 is corrupt" in message for _, _, message in results)
