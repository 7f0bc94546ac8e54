"""`train --benchmark` and `train --profile`."""

import json
import re

import jax
import pytest
from support.runs import read_directory_contents
from support.tiny_configs import build_train_args
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam import cli


def test_benchmark_projects_duration_without_writing_files(tmp_path, text, capsys):
    cli.run_command([*build_train_args(tmp_path, text, steps=5000), "--benchmark=3", "--json"])
    report = json.loads(capsys.readouterr().out)
    expected_s = report["perf/compile_s"] + 5000 * report["perf/step_s"] + 5 * report["perf/eval_s"]
    assert report["projected_s"] == pytest.approx(expected_s)
    assert not read_directory_contents(tmp_path)


def test_profile_traces_requested_steps(tmp_path):
    crossbeam.train(make_toy_config(), tmp_path, profile="3:5")
    (trace_file,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace_file)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    step_events = [name for name in names if re.fullmatch(r"\$step_runner.py:\d+ run_step", name)]
    assert len(step_events) == 3
