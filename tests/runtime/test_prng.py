"""The statistical quality of the PRNG that draws initial weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from crossbeam.runtime import prng

WIDTH = 128
KEY_COUNT = 40


@pytest.fixture(scope="module", params=[(0, 0), (0, 1), (2**32 - 1, 12345)], ids=str)
def matrices(request):
    """A normal matrix for each of the keys that `split` and `fold_in` derive from one key."""
    key = jax.random.wrap_key_data(np.uint32(request.param), impl=prng.MURMUR_PRNG)
    split_keys = jax.random.split(key, KEY_COUNT // 2)
    folded_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(KEY_COUNT // 2))
    keys = jnp.concatenate([split_keys, folded_keys])
    return np.asarray(jax.vmap(lambda key: jax.random.normal(key, (WIDTH, WIDTH)))(keys))


def test_samples_are_normally_distributed(matrices):
    assert stats.kstest(matrices.ravel(), "norm").pvalue > 1e-3


def test_samples_of_derived_keys_are_uncorrelated(matrices):
    correlations = np.corrcoef(matrices.reshape(KEY_COUNT, -1))
    assert np.abs(correlations - np.eye(KEY_COUNT)).max() < 5 / WIDTH


def test_spectral_norm_matches_gaussian_matrix(matrices):
    # Any structure among the entries would push it past the edge of a Gaussian matrix's spectrum.
    assert np.linalg.norm(matrices, 2, (1, 2)).max() < 1.08 * 2 * WIDTH**0.5


def test_float64_samples_are_normally_distributed():
    with jax.enable_x64():
        samples = jax.random.normal(jax.random.key(0, impl=prng.MURMUR_PRNG), (9999,), jnp.float64)
        assert stats.kstest(samples, "norm").pvalue > 1e-3
