"""Checksummed cache entries that machines share through $CROSSBEAM_SHARED_CACHE."""

import base64
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from crossbeam.storage import checksummed_files, disk_cache
from crossbeam.storage.content_hash import hash_json

Arrays = Mapping[str, np.ndarray]


@contextlib.contextmanager
def open_entry(path: Path) -> Iterator[Any]:
    """Yields the JSON value of the cache entry at `path`, or None if it is missing or corrupt.

    An entry that the `with` block writes to `path` is published to the shared cache on exit. A
    corrupt entry is deleted from the shared cache too, so that its replacement is published.
    """
    with disk_cache.sync_shared_cache(path):
        value = checksummed_files.read_entry(path)
        if value is not None or not path.exists():
            yield value
            return
    disk_cache.remove_cache_files(path)
    with disk_cache.sync_shared_cache(path):
        yield None


def load_or_compute(key: object, compute: Callable[[], Arrays]) -> Arrays:
    """Returns the cached result of `compute`, which must depend only on the JSON value `key`."""
    path = disk_cache.get_cache_directory("indexes") / hash_json(key)
    with open_entry(path) as entry:
        if entry is not None:
            return decode_arrays(entry)
        arrays = compute()
        checksummed_files.write_entry(path, encode_arrays(arrays))
        return arrays


def encode_arrays(arrays: Arrays) -> str:
    """Returns `arrays` as base64-encoded safetensors, for storage in JSON."""
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return base64.b64encode(safetensors.numpy.save(contiguous_arrays)).decode()


def decode_arrays(text: str | bytes) -> Arrays:
    """Returns the arrays that `encode_arrays` encoded as `text`."""
    return safetensors.numpy.load(base64.b64decode(text))
