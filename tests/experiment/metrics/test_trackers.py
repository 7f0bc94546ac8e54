"""Text metrics in each tracker, and the failure of a tracker."""

import json
import sys
import types

import pytest
from support.runs import read_metrics
from support.toy_workloads import PointSource, RegressionWorkload, make_toy_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import crossbeam


def test_tensorboard_failure_does_not_stop_training(tmp_path, capsys):
    crossbeam.train(make_toy_config(steps=2), tmp_path)
    (tmp_path / "tensorboard").rename(tmp_path / "moved")
    (tmp_path / "tensorboard").write_text("not a directory")
    assert crossbeam.train(make_toy_config(), tmp_path).step == 10
    assert "Continuing without TensorBoard" in capsys.readouterr().err


class TextTermWorkload(RegressionWorkload):
    """Has a text term whose first values are empty, very long, and invalid in UTF-8."""

    def eval_data(self):
        return PointSource(30)

    def evaluate(self, model, example):
        index = int(example["index"])
        answer = {0: "", 1: "long " * 10_000, 2: "surrogate \ud800"}.get(index, f"answer {index}")
        return {"loss": 1.0, "answer": answer, "_hidden": "secret"}


@pytest.fixture(scope="module")
def wandb_rows():
    """The rows that a fake `wandb` module receives from `text_run`."""
    return []


@pytest.fixture(scope="module")
def text_run(tmp_path_factory, wandb_rows):
    """A run that logs a text metric. A mock of W&B appends its rows to `wandb_rows`."""
    wandb_run = types.SimpleNamespace(
        step=0,
        config=types.SimpleNamespace(update=lambda *_, **__: None),
        log=lambda row, **_: wandb_rows.append(row),
        finish=lambda: None,
    )
    wandb = types.SimpleNamespace(init=lambda **_: wandb_run, Settings=dict)
    config = make_toy_config(TextTermWorkload, eval_every=5, wandb="project")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", wandb)
        return crossbeam.train(config, tmp_path_factory.mktemp("text_run"))


@pytest.fixture(scope="module")
def logged_text(text_run):
    return read_metrics(text_run.workdir)[-1]["eval/answer"]


def test_text_term_has_a_labeled_line_for_each_example(logged_text):
    assert "example 3: answer 3" in logged_text.splitlines()


def test_text_term_is_truncated(logged_text):
    assert len(logged_text.splitlines()) == 20
    assert len(logged_text) <= 4000


def test_hidden_text_term_is_not_logged(text_run):
    assert "secret" not in json.dumps(read_metrics(text_run.workdir)[-1])


def test_text_term_reaches_wandb(logged_text, wandb_rows):
    assert wandb_rows[-1]["eval/answer"] == logged_text


def test_text_term_reaches_tensorboard(text_run, logged_text):
    events = EventAccumulator(str(text_run.workdir / "tensorboard")).Reload()
    assert events.Tensors("eval/answer")[-1].tensor_proto.string_val == [logged_text.encode()]


def test_text_term_is_a_column_of_run_metrics(text_run, logged_text):
    assert text_run.metrics["eval/answer"].iloc[-1] == logged_text


def test_summaries_and_plots_accept_a_run_with_a_text_term(text_run, tmp_path):
    assert "eval/loss" in text_run._repr_html_()
    assert len(text_run.plot().axes) == 2
    crossbeam.compare(text_run).save(tmp_path / "report.html")


def test_plot_of_a_text_term_is_rejected(text_run):
    with pytest.raises(crossbeam.InputError, match="eval/answer is text"):
        text_run.plot("eval/answer")
