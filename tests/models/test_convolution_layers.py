"""The CPU convolution against XLA's, and BatchNorm's running statistics in a training step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import crossbeam
from crossbeam.experiment import assembly, input_pipeline, resume
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.models import convolution
from crossbeam.runtime.device_mesh import MeshConfig, create_layout

# In bfloat16, statistics of values with such a large mean would be inaccurate.
BATCH = np.arange(32.0).reshape(16, 2) + 100


@pytest.mark.parametrize(
    ("spatial_shape", "channel_count", "kernel_size", "stride"),
    [
        ((6, 5, 4), 8, 3, 1),
        ((6, 5, 4), 8, 3, 2),
        ((6, 5, 4), 2, 3, 1),
        ((9, 8), 3, 7, 2),
        ((5, 4), 8, 1, 2),
        ((5, 4), 8, 3, 1),
    ],
)
def test_cpu_convolution_matches_xla_in_value_and_gradients(
    spatial_shape, channel_count, kernel_size, stride
):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, *spatial_shape, channel_count))
    kernel = rng.normal(size=(*[kernel_size] * len(spatial_shape), channel_count, 9))

    def compute_value_and_gradients(convolve):
        def compute_loss(x, kernel):
            return jnp.sin(convolve(x, kernel, stride) / 9).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(x, kernel))

    cpu_results = compute_value_and_gradients(convolution.convolve_on_cpu)
    native_results = compute_value_and_gradients(convolution.convolve_native)
    for actual, expected in zip(cpu_results, native_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


class BatchNormModel(nnx.Module):
    def __init__(self):
        self.norm = convolution.BatchNorm(2)


class BatchNormWorkload(crossbeam.Workload):
    def model(self, rngs):
        return BatchNormModel()

    def loss(self, model, batch):
        return {"loss": jnp.square(model.norm(batch.astype(jnp.bfloat16)) - 1).sum(-1)}


@pytest.fixture(scope="module")
def statistics_by_step():
    """The running mean and variance after a step on `BATCH`, and then after one with a NaN."""
    config = crossbeam.Config(batch_size=16, precision="bfloat16")
    setup = RunSetup(BatchNormWorkload(config, {}), create_layout(MeshConfig.from_config(config)))
    train_step = assembly.create_train_step(setup)
    sharder = input_pipeline.BatchSharder(setup.layout, 16)
    state = resume.create_initial_state(setup)
    statistics = []
    for batch in BATCH, np.where(BATCH == 107, np.nan, 2 * BATCH):
        state, _ = train_step(state, sharder.shard_batch(batch), setup.derive_key_data("step"))
        statistics.append(
            [np.array(state.weights[f"norm/{name}"]) for name in ("mean", "variance")]
        )
    return statistics


def test_batch_norm_statistics_are_global_and_float32(statistics_by_step):
    mean, variance = statistics_by_step[0]
    np.testing.assert_allclose(mean, 0.1 * BATCH.mean(0), 1e-6)
    np.testing.assert_allclose(variance, 0.9 + 0.1 * BATCH.var(0, ddof=1), 1e-4)


def test_skipped_step_does_not_update_batch_norm_statistics(statistics_by_step):
    np.testing.assert_array_equal(statistics_by_step[1], statistics_by_step[0])
