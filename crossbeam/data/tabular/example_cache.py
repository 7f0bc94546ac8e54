"""Caches the examples that are computed from a table, so that a later start reads no rows.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import base64
import contextlib
import functools
import json
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import safetensors.numpy

from crossbeam.storage import checksummed_files, disk_cache, paths
from crossbeam.storage.assets import Assets
from crossbeam.storage.content_hash import hash_bytes, hash_json

log = logging.getLogger(__name__)

# The code that computes examples. An edit or an upgrade of any of it invalidates the cache.
CODE_PACKAGES = ("data", "generation", "interop", "workloads")
CODE_LIBRARIES = ("tokenizers", "pyarrow", "python-calamine")

Arrays = dict[str, np.ndarray]


class _Entry(TypedDict):
    """The JSON file of a cache entry."""

    value: Any  # The JSON-serializable part of the result.
    arrays: str  # The hash of the safetensors file, which is also its name.
    assets: dict[str, str]  # The assets that the computation wrote, in base64.
    logged: list[tuple[int, str]]  # The level and the text of each message that it logged.


def flatten_examples(examples: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    """Packs examples of varying shapes into two arrays for each field.

    `FIELD` is the concatenation of the flattened values, and `FIELD/shapes` has their shapes.
    """
    if not examples:
        return {}
    arrays = {}
    for field in examples[0]:
        values = [example[field] for example in examples]
        arrays[field] = np.concatenate(values, axis=None)
        arrays[f"{field}/shapes"] = np.array([value.shape for value in values], np.int32)
    return arrays


class FlattenedExamples(Sequence[dict[str, Any]]):
    """A view of the result of `flatten_examples` as the original sequence of examples.

    Attributes:
        shapes: For each field, a matrix whose row `i` is its shape in example `i`.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.shapes = {field: arrays[f"{field}/shapes"] for field in arrays if "/" not in field}
        self._end_offsets = {
            field: shapes.prod(1).cumsum() for field, shapes in self.shapes.items()
        }

    def __len__(self) -> int:
        return len(next(iter(self.shapes.values()), ()))

    def __getitem__(self, index: int) -> dict[str, Any]:  # type: ignore[override]
        if index >= len(self):
            raise IndexError(index)
        return {field: self._get_value(field, index) for field in self.shapes}

    def _get_value(self, field: str, index: int) -> np.ndarray | np.generic:
        shape = self.shapes[field][index]
        end = self._end_offsets[field][index]
        value = self._arrays[field][end - shape.prod() : end].reshape(shape)
        return value[()]  # Converts a zero-dimensional array to a scalar.


def load_or_compute(
    key: object,
    assets: Assets,
    compute: Callable[[], tuple[Any, Arrays]],
    ignored_assets: Collection[str],
) -> tuple[Any, Arrays]:
    """Returns the result of `compute`, from the cache if possible.

    A cache hit also replays the side effects of `compute`: its log messages, and its writes to
    `assets`.

    Args:
        key: A JSON value. With `assets`, it must determine the result of `compute`.
        assets: The run's assets.
        compute: Returns a JSON-serializable value, and arrays.
        ignored_assets: The names of the assets on which the result does not depend.
    """
    directory = disk_cache.get_cache_directory("tables")
    entry_path = directory / _get_entry_name(key, assets, ignored_assets)
    cached_result = _replay_entry(entry_path, assets)
    if cached_result is not None:
        return cached_result

    initial_assets = dict(assets)
    with _capture_log_messages() as messages:
        value, arrays = compute()
    content = safetensors.numpy.save(arrays)
    changed_assets = {
        name: base64.b64encode(asset).decode()
        for name, asset in assets.items()
        if initial_assets.get(name) != asset
    }
    entry = _Entry(value=value, arrays=hash_bytes(content), assets=changed_assets, logged=messages)
    # After a round trip through JSON, a cache miss returns the same types as a hit.
    entry = json.loads(json.dumps(entry))
    paths.write_atomically(directory / entry["arrays"], content)
    # A resumed run starts with the updated assets, so the entry is stored under that key too.
    resume_entry_path = directory / _get_entry_name(key, assets, ignored_assets)
    for path in {entry_path, resume_entry_path}:
        checksummed_files.write_entry(path, entry)
    return entry["value"], arrays


def _get_entry_name(key: object, assets: Assets, ignored_assets: Collection[str]) -> str:
    """Returns a cache file name that hashes `key`, the assets, the code and the log level."""
    asset_hashes = {
        name: hash_bytes(content) for name, content in assets.items() if name not in ignored_assets
    }
    # The log level decides which messages an entry records.
    return (
        f"{hash_json([_compute_code_version(), key, asset_hashes, log.getEffectiveLevel()])}.json"
    )


def _replay_entry(entry_path: Path, assets: Assets) -> tuple[Any, Arrays] | None:
    """Applies an entry's side effects and returns its result. Returns None if it is unusable."""
    entry: _Entry | None = checksummed_files.read_entry(entry_path)
    if entry is None:
        return None
    arrays_path = entry_path.parent / entry["arrays"]
    if not arrays_path.exists():
        return None
    content = arrays_path.read_bytes()
    if hash_bytes(content) != entry["arrays"]:
        return None
    assets.update({name: base64.b64decode(text) for name, text in entry["assets"].items()})
    for level, message in entry["logged"]:
        log.log(level, "%s", message)
    return entry["value"], safetensors.numpy.load(content)


@functools.cache
def _compute_code_version() -> list[str]:
    """Returns a hash of the source of `CODE_PACKAGES`, and the versions of `CODE_LIBRARIES`."""
    package_root = Path(__file__).parents[2]
    source_files = sorted(
        file for package in CODE_PACKAGES for file in package_root.glob(f"{package}/**/*.py")
    )
    source_hash = hash_bytes(b"".join(file.read_bytes() for file in source_files))
    return [source_hash, *map(metadata.version, CODE_LIBRARIES)]


class _ThreadLogRecorder(logging.Handler):
    """Records the messages, of level INFO and above, of the thread that created it."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.messages: list[tuple[int, str]] = []
        self._thread_id = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread_id:
            self.messages.append((record.levelno, record.getMessage()))


@contextlib.contextmanager
def _capture_log_messages() -> Iterator[list[tuple[int, str]]]:
    """Yields a list that receives what this thread logs within the `with` block."""
    recorder = _ThreadLogRecorder()
    logger = logging.getLogger("crossbeam")
    logger.addHandler(recorder)
    try:
        yield recorder.messages
    finally:
        logger.removeHandler(recorder)
