"""An array's checksum is the same whether the host or the devices compute it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crossbeam.runtime import prng
from crossbeam.storage.checkpoint import array_checksums


def assert_checksums_match(array):
    host_checksum = array_checksums._compute_checksum(array)
    assert int(host_checksum) == int(array_checksums._compute_checksum_on_devices(array))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
def test_host_checksum_equals_device_checksum(dtype):
    for shape in (), (7,), (3, 5, 2):
        assert_checksums_match(jnp.asarray(np.random.default_rng(0).integers(0, 3, shape), dtype))


def test_host_checksum_equals_device_checksum_in_float64():
    with jax.enable_x64():
        key = jax.random.key(0, impl=prng.MURMUR_PRNG)
        assert_checksums_match(jax.random.normal(key, (9999,), jnp.float64))
