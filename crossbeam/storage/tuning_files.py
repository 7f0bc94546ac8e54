"""Reads and writes the checksummed files that hold the autotuner's decisions.

A run stores two copies of each file. Measuring again could select other kernels, after which the
run would no longer resume bit for bit.
"""

import json
import logging

from etils import epath

from crossbeam.storage import paths
from crossbeam.storage.checksummed_files import JsonObject
from crossbeam.storage.content_hash import hash_json

log = logging.getLogger(__name__)

DIRECTORY = "tuning"
BACKUP_DIRECTORY = "backup/tuning"

# Has the keys "stack", for the library versions and the device, and "found", for the decision.
type Entry = JsonObject


def _decode_entry(content: bytes) -> Entry | None:
    """Returns the entry without its checksum, or None if `content` is corrupt."""
    try:
        entry = json.loads(content)
    except ValueError:
        return None
    if not isinstance(entry, dict):
        return None
    digest = entry.pop("digest", None)
    return entry if digest == hash_json(entry) else None


def read_entry(file: epath.Path) -> Entry | None:
    """Returns the entry in `file`, or None if it is missing or corrupt."""
    content = paths.read_if_exists(file)
    if content is None:
        return None
    entry = _decode_entry(content)
    if entry is None:
        log.warning("%s fails its checksum, so it is ignored.", file)
    return entry


def write_entry(file: epath.Path, entry: Entry) -> None:
    """Atomically writes `entry` with its checksum."""
    paths.write_file(file, json.dumps({"digest": hash_json(entry), **entry}, indent=1).encode())


def read_run_entry(workdir: epath.Path, file_name: str) -> Entry | None:
    """Returns a run's entry from either copy, or None if neither is intact."""
    return read_entry(workdir / DIRECTORY / file_name) or read_entry(
        workdir / BACKUP_DIRECTORY / file_name
    )


def write_run_entry(workdir: epath.Path, file_name: str, entry: Entry) -> None:
    """Writes both copies of a run's entry."""
    write_entry(workdir / DIRECTORY / file_name, entry)
    write_entry(workdir / BACKUP_DIRECTORY / file_name, entry)


def _list_file_names(directory: epath.Path) -> set[str]:
    return {file.name for file in paths.list_directory(directory) if file.suffix == ".json"}


def find_corrupt_files(workdir: epath.Path) -> dict[str, str]:
    """Returns the error of each missing or corrupt tuning file of a run, by relative path."""
    errors = {}
    file_names = _list_file_names(workdir / BACKUP_DIRECTORY) | _list_file_names(
        workdir / DIRECTORY
    )
    for file_name in sorted(file_names):
        for directory in DIRECTORY, BACKUP_DIRECTORY:
            relative_path = f"{directory}/{file_name}"
            content = paths.read_if_exists(workdir / relative_path)
            if content is None:
                # The backup is written second, so an interrupted write may leave it missing.
                if directory == DIRECTORY:
                    errors[relative_path] = "is missing"
            elif _decode_entry(content) is None:
                errors[relative_path] = "fails its checksum"
    return errors


def repair_files(workdir: epath.Path) -> None:
    """Replaces each missing or corrupt tuning file of a run whose other copy is intact."""
    for relative_path in find_corrupt_files(workdir):
        file_name = relative_path.rpartition("/")[2]
        if entry := read_run_entry(workdir, file_name):
            write_run_entry(workdir, file_name, entry)
