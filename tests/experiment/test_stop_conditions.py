"""The `stop` settings: consecutive non-finite steps, the target and the floor."""

import numpy as np
import pytest
from support.toy_workloads import RegressionWorkload, make_toy_config

import crossbeam
from crossbeam.analysis.inspection import describe_run


class NanLabelWorkload(RegressionWorkload):
    """With any seed but 0, every training label is NaN."""

    def transform(self, example, rng, training):
        if self.config.seed and training:
            return example | {"y": np.float32(np.nan)}
        return example


def test_nonfinite_steps_fail_the_run_without_changing_the_weights(tmp_path):
    expected = crossbeam.train(
        make_toy_config(NanLabelWorkload, steps=4), tmp_path
    ).model.out.kernel
    config = make_toy_config(
        NanLabelWorkload, seed=1, steps=50, stop__bad_steps=5, checkpoint__every=2
    )
    with pytest.raises(crossbeam.Error, match="steps 5 to 9 .* gradient of hidden/bias") as error:
        crossbeam.train(config, tmp_path, allow_change="seed")
    assert error.value.status == 1
    run = crossbeam.load(tmp_path, config=config)
    assert run.step == 8
    np.testing.assert_array_equal(run.model.out.kernel[...], expected[...])


@pytest.fixture(scope="module")
def target_config():
    return make_toy_config(steps=200, eval_every=5, stop__target=2.0)


@pytest.fixture(scope="module")
def target_run(tmp_path_factory, target_config):
    return crossbeam.train(target_config, tmp_path_factory.mktemp("target"))


def test_run_finishes_at_the_first_evaluation_that_reaches_the_target(target_run):
    losses = target_run.metrics["eval/loss"].dropna().tolist()
    assert losses[-1] <= 2 < min(losses[:-1])
    assert describe_run(target_run.workdir)["finished"]


def test_run_that_reached_its_target_does_not_continue(target_config, target_run):
    assert crossbeam.train(target_config, target_run.workdir).step == target_run.step < 200


def test_run_fails_when_its_metric_is_worse_than_stop_floor(tmp_path):
    with pytest.raises(crossbeam.Error, match="diverged at step 5.*stop.floor"):
        crossbeam.train(make_toy_config(eval_every=5, stop__floor=0.1), tmp_path)
