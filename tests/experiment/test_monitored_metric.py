"""The selection and retention of the best checkpoint."""

import pytest
from support.datasets import generate_text
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam.analysis.inspection import describe_run


@pytest.fixture(scope="module")
def maximized_workdir(tmp_path_factory):
    """A run whose best checkpoint has the highest loss, and so is an early one."""
    config = make_toy_config(
        eval_every=2, checkpoint__mode="max", checkpoint__keep=2, checkpoint__every=3
    )
    return crossbeam.train(config, tmp_path_factory.mktemp("maximized")).workdir


def find_highest_eval_loss(workdir):
    """Returns the highest evaluation loss, and its step."""
    rows = read_metrics(workdir)
    return max((row["eval/loss"], row["step"]) for row in rows if "eval/loss" in row)


def test_pruning_keeps_the_best_and_the_latest_checkpoints(maximized_workdir):
    _, best_step = find_highest_eval_loss(maximized_workdir)
    assert describe_run(maximized_workdir)["checkpoints"] == [best_step, 9, 10]


def test_best_checkpoint_evaluates_to_the_best_value(maximized_workdir):
    expected_loss, _ = find_highest_eval_loss(maximized_workdir)
    run = crossbeam.load(maximized_workdir, "best", config=make_toy_config())
    assert run.evaluate()["eval/loss"] == expected_loss


def test_best_checkpoint_is_kept_after_the_eval_data_changes(tmp_path, text):
    eval_path = tmp_path / "dev.txt"
    for steps in 2, 8:
        eval_path.write_text(generate_text(99, seed=steps))
        config = make_tiny_config(
            text,
            steps=steps,
            data__eval=str(eval_path),
            checkpoint__every=1,
            optimizer__schedule="constant",
        )
        crossbeam.train(config, tmp_path / "run")
    assert describe_run(tmp_path / "run")["checkpoints"] == [2, 6, 7, 8]
