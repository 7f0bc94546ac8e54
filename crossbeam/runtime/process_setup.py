"""Process-wide settings of JAX: its share of GPU memory, and its persistent compile cache."""

import contextlib
import os

import jax
from rich.console import Console

from crossbeam.errors import InputError
from crossbeam.runtime import compile_cache
from crossbeam.storage import disk_cache

DEVICE_MEMORY_FRACTION = 0.92  # JAX's default leaves a quarter of a GPU's memory unused.


def set_device_memory_fraction() -> None:
    """Lets JAX allocate `DEVICE_MEMORY_FRACTION` of each GPU, unless the user has set a fraction.

    It has no effect once JAX has initialized its backends.
    """
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(DEVICE_MEMORY_FRACTION))


def enable_compile_cache() -> None:
    """Adds checksums to JAX's persistent cache, and sets its directory unless the user has."""
    compile_cache.enable_checksums()
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Without a writable cache directory, every start compiles its programs.
    with contextlib.suppress(InputError):
        cache_directory = disk_cache.get_cache_directory("compiled")
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def is_notebook() -> bool:
    """Returns whether this process is the kernel of a Jupyter or Colab notebook."""
    return Console().is_jupyter
