"""The scripts in launch/, and a user's own script that calls `crossbeam.jobs`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from support.launches import build_launch_args, plan_launch
from support.runs import read_metrics
from support.tiny_configs import build_toy_train_args

SWEEP_FLAGS = ["--sweep=seed=1,2", "--sweep", "model.bias=True,False", "--name=a b"]
FAILING_WORKLOAD_SOURCE = """
import sys

class FailingWorkload(RegressionWorkload):
    def transform(self, example, rng, training):
        if self.config.seed and "train" in sys.argv:
            raise ZeroDivisionError
        return example
"""
WORK_UNIT_SCRIPT = """
import asyncio, crossbeam
from absl import app
from support.runs import wait_for_step
from xmanager import xm, xm_local

async def main():
    async with xm_local.create_experiment("test") as experiment:
        settings = {"steps": 10**7}
        jobs = crossbeam.jobs("train", "recipe.py", "runs", settings, sweep=["seed=0,1"], parallel=1)
        healthy_unit, failing_unit = [await experiment.add(job) for job in jobs]
        wait_for_step("runs/seed=0", 3)
        print(healthy_unit.get_status().is_active, failing_unit.get_status().message)
        healthy_unit.stop()
        for unit in healthy_unit, failing_unit:
            try:
                await unit.wait_until_complete()
            except xm.ExperimentUnitError as error:
                print(type(error).__name__, unit.get_status().is_failed, unit.get_status().message)

app.run(lambda _: asyncio.run(main()))
"""


def run_xmanager_script(name, *flags, env=None):
    """Runs `xmanager launch` on a script in launch/, and returns its stdout."""
    argv = [f"{sys.exec_prefix}/bin/xmanager", "launch", ROOT / "launch" / name, "--", *flags]
    return subprocess.check_output(argv, env=os.environ | (env or {}), text=True)


@pytest.fixture(scope="module")
def dry_run_output(text, tmp_path_factory):
    """The stdout of a dry run through xm_launch.py, with a secret in its environment."""
    _, *flags = build_launch_args(tmp_path_factory.mktemp("xm_launch"), text)
    flags += [*SWEEP_FLAGS, "--dry_run", "--json"]
    return run_xmanager_script("xm_launch.py", *flags, env={"HF_TOKEN": "hf_secret"})


def test_xm_launch_gives_the_same_plan_as_the_launch_command(dry_run_output, text, tmp_path):
    actual = json.loads(dry_run_output)
    expected_units = plan_launch(tmp_path, text, *SWEEP_FLAGS)["units"]
    assert len(expected_units) == 4
    assert [unit["flags"] for unit in actual["units"]] == [unit["flags"] for unit in expected_units]
    assert actual["experiment"] == "a b"


def test_plan_contains_no_secret_from_the_environment(dry_run_output):
    assert "hf_secret" not in dry_run_output


@pytest.mark.slow
def test_xm_chain_prepares_trains_and_evaluates(tmp_path, text):
    data_path = shutil.copy(text, tmp_path)
    stdout = run_xmanager_script("xm_chain.py", f"--data={data_path}", f"--workdir={tmp_path}/out")
    assert stdout.count("'finished'") == 5
    workdir = tmp_path / "out/runs/optimizer.lr=0.02"
    result = json.loads((workdir / "logs/eval/logs/result.json").read_text())
    assert result["eval/loss"] == pytest.approx(read_metrics(workdir)[-1]["eval/loss"])


@pytest.mark.slow
def test_work_unit_methods_report_queued_stopped_and_failed_jobs(tmp_path):
    build_toy_train_args(tmp_path, "FailingWorkload", FAILING_WORKLOAD_SOURCE)  # Writes recipe.py.
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "JAX_NUM_CPU_DEVICES": "1"}
    argv = [sys.executable, "-c", WORK_UNIT_SCRIPT]
    stdout = subprocess.check_output(argv, cwd=tmp_path, env=env, text=True)
    assert stdout.splitlines()[:3] == [
        "True queued: waiting for its turn; see --parallel",
        "ExperimentUnitFailedError False stopped",
        "ExperimentUnitFailedError True failed: exit status 1",
    ]
