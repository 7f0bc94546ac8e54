"""A corrupt entry of JAX's persistent cache is compiled again and replaced.

These tests also fail if JAX moves the private cache API that runtime/jax_internals.py uses.
"""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from crossbeam.runtime import process_setup

INPUT = np.arange(8, dtype=np.float32)


@pytest.fixture
def cache_hits(tmp_path):
    """Uses `tmp_path` as a user-configured cache directory, and yields the list of cache hits."""
    hits = []

    def record_event(event, **_):
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    process_setup.enable_compile_cache()
    jax.monitoring.register_event_listener(record_event)
    yield hits
    jax.monitoring.unregister_event_listener(record_event)
    jax.config.update("jax_compilation_cache_dir", previous_directory)
    compilation_cache.reset_cache()


def run_new_program(factor=3):
    """Runs a new function object, for which JAX must consult the persistent cache."""
    return np.asarray(jax.jit(lambda x: factor * x + 1)(INPUT)).tolist()


def flip_bit(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


CORRUPTIONS = {
    "first byte": lambda content: flip_bit(content, 0),
    "middle byte": lambda content: flip_bit(content, len(content) // 2),
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_recompiled_and_replaced(cache_hits, tmp_path, corruption):
    run_new_program()
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(CORRUPTIONS[corruption](entry.read_bytes()))
    assert run_new_program() == (3 * INPUT + 1).tolist()
    assert not cache_hits
    assert run_new_program() == (3 * INPUT + 1).tolist()
    assert len(cache_hits) == 1


def test_entry_copied_from_another_program_is_rejected(cache_hits, tmp_path):
    run_new_program(factor=3)
    (first_entry,) = tmp_path.glob("*-cache")
    run_new_program(factor=5)
    (second_entry,) = set(tmp_path.glob("*-cache")) - {first_entry}
    second_entry.write_bytes(first_entry.read_bytes())
    assert run_new_program(factor=5) == (5 * INPUT + 1).tolist()
