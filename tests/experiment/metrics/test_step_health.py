"""The detection of divergence, and how `status`, `compare` and the plots show it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.runs import read_metrics
from support.toy_workloads import PointSource, RegressionWorkload, make_toy_config

import crossbeam
from crossbeam.cluster.unit_status import describe_units
from crossbeam.data.sampler import MixtureSampler

EXAMPLE_COUNT = 160
BATCH_SIZE = 8


def test_nonfinite_optimizer_update_ends_the_run(tmp_path):
    expected_message = "diverged at step 1: the optimizer's update of hidden/bias"
    with pytest.raises(crossbeam.Error, match=expected_message):
        crossbeam.train(make_toy_config(optimizer__custom=optax.scale(np.nan)), tmp_path)


def test_short_run_that_skips_every_step_fails(tmp_path):
    class NanLossWorkload(RegressionWorkload):
        def loss(self, model, batch):
            return jnp.log(-jnp.abs(model(batch["x"])) - 1)

    with pytest.raises(crossbeam.Error, match="diverged"):
        crossbeam.train(make_toy_config(NanLossWorkload, steps=3), tmp_path)


class DivergingWorkload(RegressionWorkload):
    """With `optimizer.lr=1`, has a very large loss from step 1, which is NaN from step 7."""

    def train_data(self):
        return PointSource(EXAMPLE_COUNT)

    def transform(self, example, rng, training):
        if self.config.optimizer.lr != 1:
            return example
        sampler = MixtureSampler(self.config.seed, [EXAMPLE_COUNT], [(0, [1])])
        early_indices = {int(sampler[position][1]) for position in range(6 * BATCH_SIZE)}
        is_finite = not training or int(example["index"]) in early_indices
        return example | {"y": np.float32(1e4 if is_finite else np.nan)}


def make_diverging_config(**changes):
    return make_toy_config(
        DivergingWorkload, steps=12, log_every=2, eval_every=4, stop__bad_steps=3, **changes
    )


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """Contains two seeds of a run that converges, and one run that diverges."""
    directory = tmp_path_factory.mktemp("sweep")
    for seed in 0, 1:
        crossbeam.train(make_diverging_config(seed=seed), directory / f"healthy,seed={seed}")
    with pytest.raises(crossbeam.Error, match="steps 7 to 9 were skipped"):
        crossbeam.train(make_diverging_config(optimizer__lr=1), directory / "unhealthy")
    return directory


@pytest.fixture(scope="module")
def sweep_axes(sweep_directory):
    """The panels of the sweep's plot, by title."""
    figure = crossbeam.compare(sweep_directory).plot(x="steps")
    return {axes.get_title(loc="left"): axes for axes in figure.axes}


def test_plot_limits_fit_the_healthy_runs(sweep_directory, sweep_axes):
    healthy_rows = [
        row for seed in (0, 1) for row in read_metrics(sweep_directory / f"healthy,seed={seed}")
    ]
    for name, axes in sweep_axes.items():
        values = [row[name] for row in healthy_rows if name in row]
        bottom, top = axes.get_ylim()
        assert bottom < np.median(values) < top < 2 * max(values)


def test_plot_has_no_panel_for_a_standard_deviation_column(sweep_axes):
    assert sweep_axes.keys() == {"train/loss", "eval/loss", "eval/index"}


def test_status_has_the_step_of_the_divergence(sweep_directory):
    healthy, _, unhealthy = describe_units(sweep_directory)
    assert unhealthy["state"] == "failed"
    assert unhealthy["reason"].startswith("diverged at step 7: ")
    assert (healthy["state"], healthy["reason"]) == ("finished", "")


def test_comparison_has_the_step_of_the_divergence(sweep_directory, tmp_path):
    comparison = crossbeam.compare(sweep_directory)
    assert comparison.table["status"].tolist() == ["", "", "diverged at step 7"]
    comparison.save(tmp_path / "report.html")
    assert "<td>diverged at step 7</td>" in (tmp_path / "report.html").read_text()


def test_divergence_logs_a_final_row(sweep_directory):
    last_row = read_metrics(sweep_directory / "unhealthy")[-1]
    assert (last_row["step"], last_row["train/skipped_steps"]) == (9, 1)


def test_divergence_is_recorded_if_the_run_finishes_before_the_bad_step_limit(tmp_path):
    class UnevaluatedWorkload(DivergingWorkload):
        def eval_data(self):
            return None

    crossbeam.train(make_toy_config(UnevaluatedWorkload, steps=12, optimizer__lr=1), tmp_path)
    (unit,) = describe_units(tmp_path)
    assert unit["state"] == "finished"
    assert unit["reason"].startswith("diverged at step 7: ")
