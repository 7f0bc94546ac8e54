"""Fails if JAX moves or stops using a private name on which runtime/jax_internals.py depends.

test_compile_cache.py covers the private names of the compile cache.
"""

import jax
import jax.numpy as jnp
import pytest
from jax._src import clusters
from jax._src.lib import _jax

from crossbeam.runtime import jax_internals

UNKNOWN_OPTION = "xla_unknown_option"


def test_coordination_client_is_absent_in_single_process():
    assert jax_internals.get_coordination_client() is None


@pytest.mark.parametrize("method", ["key_value_set", "key_value_dir_get", "wait_at_barrier"])
def test_coordination_client_has_required_method(method):
    assert callable(getattr(_jax.DistributedRuntimeClient, method))


@pytest.mark.parametrize(("is_tpu_vm", "expected"), [(False, 1), (True, 4)])
def test_tpu_vm_host_count_comes_from_jax_cluster_detection(monkeypatch, is_tpu_vm, expected):
    monkeypatch.setattr(clusters.GceTpuCluster, "is_env_present", lambda: is_tpu_vm)
    monkeypatch.setattr(clusters.GceTpuCluster, "get_process_count", lambda: 4)
    assert jax_internals.get_tpu_vm_host_count() == expected


def test_default_compiler_options_reach_plain_jit():
    x = jnp.ones(3)
    with (
        jax_internals.set_default_compiler_options(lambda: {UNKNOWN_OPTION: True}),
        pytest.raises(jax.errors.JaxRuntimeError, match=UNKNOWN_OPTION),
    ):
        jax.jit(lambda x: x + 1)(x)


def test_default_compiler_options_are_removed_on_exit():
    with jax_internals.set_default_compiler_options(lambda: {UNKNOWN_OPTION: True}):
        pass
    assert jax.jit(lambda x: x + 2)(1) == 3


def test_explicit_compiler_option_overrides_default():
    option = "xla_gpu_shard_autotuning"
    with jax_internals.set_default_compiler_options(lambda: {option: "not a boolean"}):
        assert jax.jit(lambda x: x + 3, compiler_options={option: False})(1) == 4
