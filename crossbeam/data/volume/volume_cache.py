"""Caches the arrays of a preprocessed volume, and verifies each when a process first reads it.

Startup therefore reads only the summaries, however large the data set is.
"""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache, paths
from crossbeam.storage.content_hash import hash_stream

log = logging.getLogger(__name__)

# The stored name of each array. "places" holds `VolumeArrays.foreground_indices`.
type ArrayName = Literal["image", "mask", "places"]
ARRAY_NAMES: tuple[ArrayName, ...] = ("image", "mask", "places")


class VolumeArrays(NamedTuple):
    """The result of preprocessing a scan and its mask."""

    image: np.ndarray  # float32, with channels last.
    mask: np.ndarray  # uint8, with the spatial shape of `image`.
    foreground_indices: np.ndarray  # Flat indices into `mask`, equally many for each nonzero label.
    labels: list[int]  # The values in the mask before resampling.


class VolumeSummary(TypedDict):
    """The JSON file of a cache entry."""

    labels: list[int]
    channels: int
    checksums: dict[str, str]  # Of each array's file.


class CachedVolume:
    """A cache entry that recomputes itself if a file is missing or corrupt.

    Attributes:
        summary: The metadata, which is available without reading any array.
    """

    def __init__(self, summary_file: Path, compute_arrays: Callable[[], VolumeArrays]) -> None:
        """Reads `summary_file` or, if it is unusable, writes the result of `compute_arrays`."""
        self._summary_file = summary_file
        self._compute_arrays = compute_arrays
        self._array_files = {name: summary_file.with_suffix(f".{name}.npy") for name in ARRAY_NAMES}
        self._verified_names: set[ArrayName] = set()
        self._lock = threading.Lock()
        with disk_cache.sync_shared_cache(*self._array_files.values(), summary_file):
            summary = checksummed_files.read_entry(summary_file)
        self.summary: VolumeSummary = summary or self._write_entry()

    def load_array(self, name: ArrayName) -> np.ndarray:
        """Returns an array, memory-mapped anew on each call so that no pages stay resident.

        Raises:
            InputError: The array is corrupt, and recomputing it gives a different result.
        """
        with self._lock:
            if name not in self._verified_names or not self._array_files[name].exists():
                self._verify_or_rebuild(name)
        return np.load(self._array_files[name], mmap_mode="r")

    def _write_entry(self) -> VolumeSummary:
        """Computes and writes all arrays, then the summary, and publishes them."""
        result = self._compute_arrays()
        arrays = {"image": result.image, "mask": result.mask, "places": result.foreground_indices}
        checksums: dict[str, str] = {}
        for name, file in self._array_files.items():
            with paths.open_atomic_writer(file) as stream:
                np.save(stream, arrays[name])
            checksums[name] = str(_hash_file(file))
        channel_count = result.image.shape[3]
        summary = VolumeSummary(labels=result.labels, channels=channel_count, checksums=checksums)
        checksummed_files.write_entry(self._summary_file, summary)
        disk_cache.publish_to_shared_cache(*self._array_files.values(), self._summary_file)
        self._verified_names.update(ARRAY_NAMES)
        return summary

    def _verify_or_rebuild(self, name: ArrayName) -> None:
        """Verifies the checksum of the array `name`, and rewrites the entry on a mismatch."""
        file = self._array_files[name]
        if _hash_file(file) != self.summary["checksums"][name]:
            log.warning("%s is missing or fails its checksum, so is prepared again.", file)
            if self._write_entry() != self.summary:
                raise InputError(
                    f"{file} was corrupt, and the volume that it was prepared from has changed "
                    "since this process started; run the same command again"
                )
        self._verified_names.add(name)


def _hash_file(file: Path) -> str | None:
    """Returns the content hash of `file`, or None if it does not exist."""
    try:
        with file.open("rb") as stream:
            return hash_stream(stream)
    except FileNotFoundError:
        return None
