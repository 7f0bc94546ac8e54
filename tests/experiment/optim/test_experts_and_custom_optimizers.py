"""Optimizers on stacked experts and on embedding types, and the example of a custom optimizer."""

import numpy as np
import pytest
from support import ROOT
from support.model_setups import sample_normal
from support.tiny_configs import make_tiny_settings

import crossbeam
from crossbeam.config import override
from crossbeam.experiment.optim.optimizers import OptimizerConfig, create_optimizer


def compute_update(config, path, axes, weight, gradient, embedding_paths=()):
    optimizer = create_optimizer(config, {path: axes}, embedding_paths)
    params = {path: weight}
    updates, _ = optimizer.update({path: gradient}, optimizer.init(params), params)
    return updates[path]


@pytest.mark.parametrize("name", ["muon", "lamb"])
def test_each_expert_is_updated_as_a_separate_matrix(name):
    config = OptimizerConfig(name=name, weight_decay=0.1)
    weights, gradients = sample_normal(2, 2, 3, 8, 4)
    actual = compute_update(config, "w", ("layers", "experts", "embed", "mlp"), weights, gradients)
    expected = compute_update(config, "w", ("embed", "mlp"), weights[1, 2], gradients[1, 2])
    np.testing.assert_allclose(actual[1, 2], expected, atol=1e-6)


def test_muon_selects_adam_by_type_as_it_does_by_name():
    config = OptimizerConfig(name="muon")
    arguments = ((None, None), *sample_normal(2, 8, 4))
    actual = compute_update(config, "table", *arguments, embedding_paths=["table"])
    np.testing.assert_array_equal(actual, compute_update(config, "my_embedding", *arguments))


def test_signum_example_reduces_the_loss(tmp_path, text):
    example = crossbeam.get_config(ROOT / "examples/signum.py")
    run = crossbeam.train(override(example, make_tiny_settings(text, {})), tmp_path)
    losses = run.metrics["train/loss"]
    assert losses.iloc[-1] < losses.iloc[0] - 0.3
