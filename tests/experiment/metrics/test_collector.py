"""What happens between two logged steps appears in the next row, and in the plots."""

import signal

import numpy as np
import pytest
from support.runs import read_metrics, read_training_result
from support.toy_workloads import PointSource, RegressionWorkload, make_toy_config

import crossbeam
from crossbeam.cluster.unit_status import describe_units
from crossbeam.data.sampler import MixtureSampler
from crossbeam.experiment.step_runner import StepRunner

EXAMPLE_COUNT = 160
BATCH_SIZE = 8
SPIKE_LOSS = 250_000


def get_first_index(step):
    """Returns the index of the first example of `step`, at seed 0."""
    return int(MixtureSampler(0, [EXAMPLE_COUNT], [(0, [1])])[(step - 1) * BATCH_SIZE][1])


SPIKE_INDEX = get_first_index(4)
NAN_INDEX = get_first_index(5)


class SpikingWorkload(RegressionWorkload):
    """Has a loss of about `SPIKE_LOSS` at step 4, and of NaN at step 5."""

    def train_data(self):
        return PointSource(EXAMPLE_COUNT)

    def transform(self, example, rng, training):
        targets = {SPIKE_INDEX: np.sqrt(BATCH_SIZE * SPIKE_LOSS), NAN_INDEX: np.nan}
        if training and int(example["index"]) in targets:
            return example | {"y": np.float32(targets[int(example["index"])])}
        return example


def make_spiking_config(log_every=10, **changes):
    return make_toy_config(SpikingWorkload, steps=20, log_every=log_every, **changes)


@pytest.fixture(scope="module")
def spiking_run(tmp_path_factory):
    return crossbeam.train(make_spiking_config(), tmp_path_factory.mktemp("spiking"))


def test_row_has_the_maxima_of_its_interval(spiking_run, tmp_path):
    step_metrics = crossbeam.train(make_spiking_config(log_every=1), tmp_path).metrics
    assert step_metrics["train/loss"][3] == pytest.approx(SPIKE_LOSS, rel=0.01)
    first_row, second_row = read_metrics(spiking_run.workdir)
    for row, interval in (first_row, step_metrics[:10]), (second_row, step_metrics[10:]):
        assert row["train/max_loss"] == interval["train/loss"].max()
        assert row["train/max_grad_norm"] == interval["train/grad_norm"].max()


def test_row_counts_the_skipped_steps_of_its_interval(spiking_run):
    assert [row["train/skipped_steps"] for row in read_metrics(spiking_run.workdir)] == [1, 0]


def test_float16_overflows_count_as_skipped_steps(tmp_path):
    crossbeam.train(make_toy_config(precision="float16", log_every=10), tmp_path)
    (row,) = read_metrics(tmp_path)
    halving_count = np.log2(2**15 / row["train/loss_scale"])
    assert row["train/skipped_steps"] == halving_count > 0


@pytest.mark.parametrize(("interruption", "expected_step"), [("stopped", 8), ("killed", 6)])
def test_resume_within_an_interval_logs_the_same_rows(
    spiking_run, tmp_path, monkeypatch, interruption, expected_step
):
    run_step = StepRunner.run_step

    def interrupt_at_step_8(runner, state, batch):
        if runner.metadata.step == 7:
            if interruption == "killed":
                raise SystemExit
            signal.raise_signal(signal.SIGTERM)
        return run_step(runner, state, batch)

    config = make_spiking_config(checkpoint__every=6)
    with monkeypatch.context() as patch, pytest.raises((crossbeam.Stopped, SystemExit)):
        patch.setattr(StepRunner, "run_step", interrupt_at_step_8)
        crossbeam.train(config, tmp_path)
    assert describe_units(tmp_path)[0]["step"] == expected_step
    crossbeam.train(config, tmp_path)
    assert read_metrics(tmp_path)[0]["train/max_loss"] == pytest.approx(SPIKE_LOSS, rel=0.01)
    assert read_training_result(tmp_path) == read_training_result(spiking_run.workdir)


def test_plots_label_a_spike_without_flattening_the_curve(spiking_run):
    for figure in spiking_run.plot(), crossbeam.compare(spiking_run).plot():
        axes = figure.axes[0]
        peak = max(max(line.get_ydata()) for line in axes.lines)
        assert peak == pytest.approx(SPIKE_LOSS, rel=0.01)
        assert [label.get_text() for label in axes.texts] == [f"max {peak:.6g}"]
        assert axes.get_ylim()[1] < 5 * spiking_run.metrics["train/loss"].max()


def test_comparison_table_counts_the_skipped_steps(spiking_run):
    assert crossbeam.compare(spiking_run).table["skipped steps"].tolist() == [1]
