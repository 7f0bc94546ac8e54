"""Custom optimizers, `init_from` and the moving average, with a user's workload."""

import numpy as np
import optax
import pytest
from support.runs import read_metrics
from support.toy_workloads import AugmentedWorkload, make_toy_config

import crossbeam

LEARNING_RATE = 0.02  # The toy config's `optimizer.lr`.


@pytest.fixture(scope="module")
def lion_factory_run(tmp_path_factory):
    config = make_toy_config(optimizer__custom=optax.lion)
    return crossbeam.train(config, tmp_path_factory.mktemp("lion_factory"))


@pytest.fixture(scope="module")
def prebuilt_lion_run(tmp_path_factory):
    config = make_toy_config(
        optimizer__custom=optax.lion(LEARNING_RATE), optimizer__schedule="cosine"
    )
    return crossbeam.train(config, tmp_path_factory.mktemp("prebuilt_lion"))


def test_optimizer_factory_receives_the_learning_rate(lion_factory_run, tmp_path):
    initial_bias = crossbeam.train(make_toy_config(steps=0), tmp_path).weights["out/bias"]
    # Each of Lion's updates is plus or minus the learning rate.
    update_count = (lion_factory_run.weights["out/bias"] - initial_bias).item() / LEARNING_RATE
    assert update_count == pytest.approx(round(update_count), abs=0.02)


def test_prebuilt_optimizer_ignores_the_schedule(prebuilt_lion_run, lion_factory_run):
    expected = lion_factory_run.metrics["train/loss"].tolist()
    assert prebuilt_lion_run.metrics["train/loss"].tolist() == expected
    assert "train/lr" not in prebuilt_lion_run.metrics


@pytest.fixture(scope="module")
def parent_run(tmp_path_factory):
    return crossbeam.train(make_toy_config(checkpoint__every=5), tmp_path_factory.mktemp("parent"))


@pytest.fixture(scope="module")
def partly_frozen_run(parent_run, tmp_path_factory):
    config = make_toy_config(
        init_from=str(parent_run.workdir),
        optimizer__frozen="^hidden",
        optimizer__weight_decay=1.0,
        steps=3,
    )
    return crossbeam.train(config, tmp_path_factory.mktemp("frozen"))


def test_only_frozen_weights_keep_their_pretrained_values(parent_run, partly_frozen_run):
    unchanged_paths = [
        path
        for path, array in partly_frozen_run.weights.items()
        if np.array_equal(array, parent_run.weights[path])
    ]
    assert unchanged_paths == ["hidden/bias", "hidden/kernel"]


def test_init_from_creates_new_optimizer_state_for_trainable_weights(partly_frozen_run):
    adam_state = partly_frozen_run.state().optimizer[0]
    assert adam_state.count == 3
    assert list(adam_state.mu) == ["out/bias", "out/kernel"]


def test_init_from_loads_the_named_step(parent_run, tmp_path):
    run = crossbeam.train(make_toy_config(init_from=f"{parent_run.workdir}@5", steps=0), tmp_path)
    expected = crossbeam.load(parent_run.workdir, 5, config=make_toy_config()).evaluate()
    assert run.evaluate()["eval/loss"] == expected["eval/loss"]


def test_init_from_rejects_a_run_that_lacks_a_weight(parent_run, tmp_path):
    config = make_toy_config(AugmentedWorkload, init_from=str(parent_run.workdir))
    with pytest.raises(crossbeam.InputError, match="has no weight for norm/"):
        crossbeam.train(config, tmp_path)


def test_evaluation_and_load_use_the_moving_average(tmp_path):
    config = make_toy_config(optimizer__ema=0.3)
    expected = 0
    for step in range(7):
        config.steps = step
        run = crossbeam.train(config, tmp_path)
        kernel = np.asarray(run.state().weights["out/kernel"])
        decay = min(0.3, step / (step + 9))
        expected = decay * expected + (1 - decay) * kernel
    assert not np.allclose(kernel, expected)
    np.testing.assert_allclose(run.model.out.kernel[...], expected, atol=1e-6)
    assert run.evaluate()["eval/loss"] == read_metrics(tmp_path)[-1]["eval/loss"]
