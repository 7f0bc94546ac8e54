"""A `train` process that a signal ends resumes to the result of an uninterrupted run."""

import random
import shutil
import signal
import time

import pytest
from support.processes import finish_process, run_command, start_command
from support.runs import read_metrics, read_training_result, wait_for_step
from support.tiny_configs import build_toy_train_args, build_train_args
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from crossbeam.analysis.inspection import describe_run

# An epoch is 45 steps, so the signals fall near the ends of several epochs.
SETTINGS = {"steps": 400, "model__dropout": 0.1, "checkpoint__every": 23, "eval_every": 100}


@pytest.fixture(scope="module")
def uninterrupted_result(tmp_path_factory, text):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    run_command(*build_train_args(workdir, text, **SETTINGS))
    return read_training_result(workdir)


@pytest.fixture(scope="module")
def killed_workdir(tmp_path_factory, text):
    """A run that finished after five SIGKILLs at random steps."""
    workdir = tmp_path_factory.mktemp("killed")
    args = build_train_args(workdir, text, **SETTINGS)
    rng = random.Random(0)
    for step in sorted(rng.sample(range(1, 300), 5)):
        kill_step = max([step, *(row["step"] + 1 for row in read_metrics(workdir))])
        process = start_command(*args)
        wait_for_step(workdir, kill_step, process)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        finish_process(process, -signal.SIGKILL)
    run_command(*args)
    return workdir


def test_resume_after_five_sigkills_is_bitwise(killed_workdir, uninterrupted_result):
    assert read_training_result(killed_workdir) == uninterrupted_result


def test_tensorboard_has_each_step_once_after_sigkills(killed_workdir):
    events = EventAccumulator(str(killed_workdir / "tensorboard")).Reload().Scalars("train/loss")
    expected = [(row["step"], row["train/loss"]) for row in read_metrics(killed_workdir)]
    assert [(event.step, event.value) for event in events] == expected


def test_resume_after_sigterm_and_sigint_is_bitwise(tmp_path, text, uninterrupted_result):
    args = build_train_args(tmp_path, text, **SETTINGS | {"checkpoint__every": 0})
    for step, signal_number in (20, signal.SIGTERM), (150, signal.SIGINT):
        process = start_command(*args)
        wait_for_step(tmp_path, step, process)
        process.send_signal(signal_number)
        _, stderr = finish_process(process, 75)
        saved_step = describe_run(tmp_path)["step"]
        assert f"saved at step {saved_step}" in stderr
        assert saved_step == read_metrics(tmp_path)[-1]["step"] >= step
    run_command(*args)
    assert read_training_result(tmp_path) == uninterrupted_result


def test_sighup_saves_and_exits_75(tmp_path):
    workdir = tmp_path / "run"
    args = build_toy_train_args(tmp_path, steps=10**7, eval_every=0)
    process = start_command(*args, prefix=["env", "--default-signal=HUP"])
    wait_for_step(workdir, 5, process)
    process.send_signal(signal.SIGHUP)
    finish_process(process, 75)
    assert describe_run(workdir)["step"] == read_metrics(workdir)[-1]["step"]


def test_run_under_nohup_survives_sighup_until_its_workdir_is_moved(tmp_path):
    workdir = tmp_path / "run"
    args = build_toy_train_args(tmp_path, steps=10**7, eval_every=0)
    process = start_command(*args, prefix=["nohup"])
    wait_for_step(workdir, 5, process)
    process.send_signal(signal.SIGHUP)
    wait_for_step(workdir, read_metrics(workdir)[-1]["step"] + 500, process)
    shutil.move(workdir, tmp_path / "moved")
    _, stderr = finish_process(process, 1, timeout=20)
    assert "was deleted or moved" in stderr
    assert not workdir.exists()
