"""A user's model is initialized with JAX's default PRNG implementation."""

import jax
import pytest
from flax import nnx
from support.toy_workloads import RegressionWorkload, ToyMlp, make_toy_config

import crossbeam


class PoissonInitWorkload(RegressionWorkload):
    """Uses `jax.random.poisson`, which accepts only threefry keys."""

    def model(self, rngs):
        model = ToyMlp(rngs)
        model.counts = nnx.Param(jax.random.poisson(rngs.params(), 3.0, (500,)) * 1.0)
        return model


def test_user_model_can_sample_with_threefry_only_distribution(tmp_path):
    run = crossbeam.train(make_toy_config(PoissonInitWorkload, steps=0), tmp_path)
    assert run.weights["counts"].mean() == pytest.approx(3, abs=0.3)
