"""`launch` compares the data of a finished run with the current data."""

import shutil

import pytest
from support.datasets import generate_text
from support.processes import run_command
from support.tiny_configs import build_train_args, make_tiny_config

import crossbeam


@pytest.fixture(scope="module")
def directory(tmp_path_factory, text):
    """Contains `train.txt`, and the finished `run` that was trained on it."""
    directory = tmp_path_factory.mktemp("relaunch")
    crossbeam.train(make_tiny_config(shutil.copy(text, directory / "train.txt")), directory / "run")
    return directory


def launch_run(directory, expected_status=0):
    """Returns the stderr of `launch` with the run's original flags."""
    _, *flags = build_train_args(directory / "run", directory / "train.txt")
    _, stderr = run_command("launch", *flags, status=expected_status)
    return stderr


def test_launch_skips_a_finished_run(directory, text):
    shutil.copy(text, directory / "train.txt")
    assert "skipped" in launch_run(directory)


def test_launch_rejects_changed_data(directory):
    (directory / "train.txt").write_text(generate_text(6000, seed=1))
    assert "train.txt changed" in launch_run(directory, expected_status=2)
