"""The files with the hashes of the training data that a run has read: a snapshot and increments.

Each start writes a snapshot at its first save, and only an increment at each later one. An
increment's name begins with its snapshot's id, so one that a kill left behind has no effect.
"""

import logging
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from etils import epath

from crossbeam.storage import checksummed_files, paths
from crossbeam.storage.checksummed_files import JsonValue

log = logging.getLogger(__name__)

SNAPSHOT_FILE = "read_hashes.json"
INCREMENT_DIRECTORY = "read_hashes"
MAX_PARALLEL_REQUESTS = 32


class StoredEntries(NamedTuple):
    """The content of the intact files. Each dictionary has an entry for each reader's key."""

    snapshot: dict[str, dict[str, str]]
    increments: list[dict[str, str]]


def _list_increments(workdir: epath.Path) -> list[epath.Path]:
    files = paths.list_directory(workdir / INCREMENT_DIRECTORY)
    return [file for file in files if file.suffix == ".json" and not file.name.startswith(".")]


class HashFileWriter:
    """Writes one snapshot, and then its increments, for one start of the run in `workdir`."""

    def __init__(self, workdir: epath.Path) -> None:
        self._workdir = workdir
        self._snapshot_id = uuid.uuid4().hex[:16]
        self._increment_count = 0
        self.has_snapshot = False

    def write_snapshot(self, entries: Mapping[str, Mapping[str, str]]) -> None:
        """Writes `entries` as the snapshot, and deletes the increments of earlier starts."""
        content = {"id": self._snapshot_id, "entries": entries}
        checksummed_files.write_entry(self._workdir / SNAPSHOT_FILE, content)
        self.has_snapshot = True
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
            list(pool.map(lambda file: file.unlink(), _list_increments(self._workdir)))

    def write_increment(self, entries: Mapping[str, str]) -> None:
        """Adds `entries` to the snapshot that this object has written."""
        self._increment_count += 1
        name = f"{self._snapshot_id}-{self._increment_count}.json"
        file = self._workdir / INCREMENT_DIRECTORY / name
        paths.make_parent_directory(file)
        checksummed_files.write_entry(file, entries)


def _read_entry(file: epath.Path) -> JsonValue:
    """Returns the value in `file`, or None if it is missing or corrupt."""
    content = paths.read_if_exists(file)
    if content is None:
        return None
    value = checksummed_files.decode_entry(content)
    if value is None:
        log.warning("%s is corrupt, so the data is not checked against the reads in it.", file)
    return value


def read_entries(workdir: epath.Path) -> StoredEntries:
    """Returns the run's snapshot and its increments, which are empty if it has none."""
    snapshot = _read_entry(workdir / SNAPSHOT_FILE)
    if snapshot is None:
        return StoredEntries({}, [])
    files = [file for file in _list_increments(workdir) if file.name.startswith(snapshot["id"])]
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
        increments = list(filter(None, pool.map(_read_entry, files)))
    return StoredEntries(snapshot["entries"], increments)


def find_corrupt_files(workdir: epath.Path) -> dict[str, str]:
    """Returns an error message for each corrupt file, by its path relative to `workdir`."""
    increment_names = [f"{INCREMENT_DIRECTORY}/{file.name}" for file in _list_increments(workdir)]
    errors = {}
    for name in SNAPSHOT_FILE, *increment_names:
        content = paths.read_if_exists(workdir / name)
        if content is not None and checksummed_files.decode_entry(content) is None:
            errors[name] = "fails its checksum"
    return errors
