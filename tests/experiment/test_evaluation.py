"""Evaluation on named sets."""

import pytest
from support.datasets import generate_text
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config

import crossbeam


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains the evaluation sets: news.txt is within `data.eval_tokens`, and code.txt isn't."""
    directory = tmp_path_factory.mktemp("named_sets")
    for name, size in ("news", 100), ("code", 2000):
        (directory / f"{name}.txt").write_text(generate_text(size, seed=size).upper())
    return directory


@pytest.fixture(scope="module")
def run(directory, text):
    eval_sets = f"news={directory}/news.txt,code={directory}/code.txt"
    config = make_tiny_config(text, data__eval=eval_sets, data__eval_tokens=160)
    config.checkpoint.metric = "code/loss"
    return crossbeam.train(config, directory / "run")


@pytest.fixture(scope="module")
def last_row(run):
    return read_metrics(run.workdir)[-1]


@pytest.fixture(scope="module")
def separate_losses(run, directory):
    """The loss of each set when it is evaluated alone."""
    return {name: run.evaluate(directory / f"{name}.txt")["eval/loss"] for name in ("news", "code")}


def test_eval_tokens_limits_each_set(last_row):
    assert (last_row["eval/news/examples"], last_row["eval/code/examples"]) == (7, 10)


@pytest.mark.parametrize("name", ["news", "code"])
def test_named_set_has_the_loss_that_it_has_alone(last_row, separate_losses, name):
    assert last_row[f"eval/{name}/loss"] == pytest.approx(separate_losses[name])


def test_overall_loss_weights_the_sets_by_their_tokens(last_row, separate_losses):
    expected = (99 * separate_losses["news"] + 160 * separate_losses["code"]) / 259
    assert last_row["eval/loss"] == pytest.approx(expected)


def test_loaded_run_evaluates_the_named_sets(run, last_row):
    assert run.evaluate()["eval/code/loss"] == pytest.approx(last_row["eval/code/loss"])
