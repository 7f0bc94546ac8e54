"""Runs that each release stored open, evaluate identically and resume as that release would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT
from support.runs import read_metrics

import crossbeam
from crossbeam.analysis import inspection

pytestmark = pytest.mark.slow
FORMAT_1_RUNS = "lm lm_finetune bert_pretrain bert_classify bert_regress bert_choice vit resnet unet3d synthesis"
# The run format of each release, and the recipes of store_released_runs.py that it stores.
RELEASES = {
    "bf9d5f6": (1, FORMAT_1_RUNS.split()),
    "2ce06ec": (2, ["lm", "lm_finetune", "chat", "dpo", "grpo"]),
}


def extract_release(release, directory):
    if subprocess.run(["git", "cat-file", "-e", release], cwd=ROOT).returncode:
        pytest.skip("this checkout lacks the release's commit")
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", release], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory


@pytest.mark.parametrize("release", RELEASES)
def test_released_runs_evaluate_and_resume_unchanged(tmp_path, release):
    checkout = extract_release(release, tmp_path / "old")
    run_format, names = RELEASES[release]
    script = shutil.copy(Path(__file__).with_name("store_released_runs.py"), checkout / "tests")
    env = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, script, tmp_path, *names], env=env, check=True)
    for name in names:
        workdir = tmp_path / name
        assert json.loads((workdir / "run.json").read_text())["crossbeam_format"] == run_format
        check_run(workdir, expected_losses=json.loads(workdir.with_suffix(".json").read_text()))


def check_run(workdir, expected_losses):
    assert inspection.verify_run(workdir) == {}, workdir.name
    config_path = workdir.with_suffix(".py")  # Only a run with a user's code has one.
    run = crossbeam.load(workdir, config=config_path if config_path.exists() else None)
    # The class that an unqualified F1 refers to differs from format 1's.
    expected = {
        name: value
        for name, value in read_metrics(workdir)[-1].items()
        if name.startswith("eval/") and name != "eval/f1"
    }
    metrics = run.evaluate()
    actual = {name: metrics[name] for name in expected}
    assert actual == pytest.approx(expected, abs=1e-5), workdir.name

    config = crossbeam.get_config(run.config)
    config.steps = 5
    losses = crossbeam.train(config, workdir).metrics["train/loss"].tolist()
    assert losses == pytest.approx(expected_losses, abs=1e-5), workdir.name
    assert inspection.verify_run(workdir) == {}, workdir.name


def test_released_example_files_load_unedited(tmp_path):
    paths = sorted(extract_release("2ce06ec", tmp_path / "old").glob("examples/*.py"))
    assert paths
    for path in paths:
        assert isinstance(crossbeam.get_config(path), crossbeam.Config)
