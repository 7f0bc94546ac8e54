"""`crossbeam.load`, and what the `Run` that it returns reads and computes."""

import shutil
import signal

import numpy as np
import pytest
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config
from support.toy_workloads import PointSource, make_toy_config

import crossbeam


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """A finished run of a custom workload, with markup in its name."""
    directory = tmp_path_factory.mktemp("runs") / "<b>"
    crossbeam.train(make_toy_config(), directory)
    return directory


@pytest.fixture(scope="module")
def run(workdir):
    return crossbeam.load(workdir, config=make_toy_config())


@pytest.fixture(scope="module")
def examples():
    return [PointSource(5)[index] for index in range(5)]


def compute_expected_losses(run, examples):
    return [(run.model(example["x"]) - example["y"]) ** 2 for example in examples]


def test_load_requires_config_for_custom_workload(workdir):
    with pytest.raises(crossbeam.InputError, match="RegressionWorkload, is your own code.*config="):
        crossbeam.load(workdir)


def test_load_prints_nothing(workdir, capfd):
    capfd.readouterr()
    crossbeam.load(workdir, config=make_toy_config())
    assert capfd.readouterr() == ("", "")


def test_load_installs_no_signal_handler(workdir):
    def get_handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    expected = get_handlers()
    crossbeam.load(workdir, config=make_toy_config())
    assert get_handlers() == expected


def test_state_restores_step_counter(run):
    assert run.state().step == 10


def test_per_example_returns_loss_of_each_example(run, examples):
    expected = compute_expected_losses(run, examples)
    np.testing.assert_allclose(run.per_example(examples)["loss"], expected, rtol=1e-4)


def test_evaluate_returns_mean_loss(run, examples):
    expected = np.mean(compute_expected_losses(run, examples))
    assert run.evaluate(examples)["eval/loss"] == pytest.approx(expected, rel=1e-4)


def test_evaluate_rejects_path_that_workload_ignores(run):
    with pytest.raises(crossbeam.InputError, match="doesn't read data.eval"):
        run.evaluate("other.csv")


def test_metrics_has_row_per_logged_step(run):
    assert run.metrics["step"].tolist() == list(range(1, 11))


def test_plot_draws_training_loss(run):
    expected = [row["train/loss"] for row in read_metrics(run.workdir)]
    assert run.plot().axes[0].lines[0].get_ydata().tolist() == expected


def test_html_summary_escapes_markup(run):
    assert "&lt;b&gt;" in run._repr_html_()


def test_dpo_reference_is_pinned_to_parent_checkpoint(tmp_path, text):
    def train_parent(steps):
        config = make_tiny_config(text, steps=steps, optimizer__schedule="constant")
        crossbeam.train(config, tmp_path / "parent")

    for name, word in ("train", "fox"), ("new", "dog"):
        row = f'{{"prompt": "a {word}", "chosen": " jumps", "rejected": " sleeps"}}\n'
        (tmp_path / f"{name}.jsonl").write_text(row)
    train_parent(steps=12)
    config = crossbeam.get_config("lm_dpo")
    config.init_from = str(tmp_path / "parent")
    config.data.train = str(tmp_path / "train.jsonl")
    config.steps = 0
    config.batch_size = 8
    config.data.holdout = 0
    config.data.seq_len = 16
    crossbeam.train(config, tmp_path / "dpo")
    train_parent(steps=13)

    # With no step taken, the policy equals the reference, so the reward is 0.
    metrics = crossbeam.load(tmp_path / "dpo").evaluate(tmp_path / "new.jsonl")
    assert metrics["eval/chosen_reward"] == pytest.approx(0, abs=1e-5)

    shutil.rmtree(tmp_path / "parent/checkpoints/12")
    with pytest.raises(crossbeam.InputError, match="no longer holds checkpoint 12"):
        crossbeam.load(tmp_path / "dpo").evaluate(tmp_path / "new.jsonl")
