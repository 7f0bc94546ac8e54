"""Stores the hashes that a run computes as it reads large data, and restores them on a resume."""

import logging
from collections.abc import Sequence

import numpy as np

from crossbeam.data import cache_entries
from crossbeam.data.read_hashes import CheckedReader, StoredHashes
from crossbeam.errors import InputError
from crossbeam.experiment.config_diff import ConfigChange
from crossbeam.runtime import multihost
from crossbeam.storage import read_hash_files, run_lookup
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)


def save_hashes(readers: Sequence[CheckedReader], writer: read_hash_files.HashFileWriter) -> None:
    """Stores the hashes of what the primary host has read, if the data needs any.

    After the first call, the cost depends only on what was read since the previous one.
    """
    active_readers = [reader for reader in readers if reader.is_active]
    new_hashes = {reader.key: reader.take_new_hashes() for reader in active_readers}
    if not active_readers or not multihost.is_primary_host():
        return
    if not writer.has_snapshot:
        writer.write_snapshot({reader.key: reader.export_hashes() for reader in active_readers})
        return
    increment = {
        key: cache_entries.encode_arrays(arrays)
        for key, arrays in new_hashes.items()
        if arrays["indices"].size
    }
    if increment:
        writer.write_increment(increment)


def restore_hashes(
    readers: Sequence[CheckedReader],
    run_directory: RunDirectory,
    metadata: CheckpointMetadata,
    allow_change: Sequence[str],
) -> None:
    """Makes `readers` check their reads against those that led to the checkpoint `metadata`.

    Every host must call it. An allowed change is appended to `metadata.config_changes`.

    Raises:
        InputError: Data that the run has read has changed, and `allow_change` doesn't permit it.
    """
    if not readers or not metadata.step:
        return
    hashes_by_key = _read_hashes(run_directory, metadata)
    readers_and_hashes = [
        (reader, hashes_by_key[reader.key]) for reader in readers if reader.key in hashes_by_key
    ]
    local_difference = _find_difference(readers_and_hashes) if multihost.is_primary_host() else None
    difference = multihost.all_gather(local_difference)[0]
    is_allowed = bool({"data", "data.train"}.intersection(allow_change))
    if not is_allowed:
        if difference:
            raise InputError(difference)
        for reader, hashes in readers_and_hashes:
            reader.adopt_hashes(hashes)
    elif difference:
        setting = metadata.settings["data.train"]
        change = ConfigChange(step=metadata.step, field="data.train", old=setting, new=setting)
        metadata.config_changes = [*metadata.config_changes, change]
        log.info("From step %d, the content of data.train changes.", metadata.step)


def _read_hashes(
    run_directory: RunDirectory, metadata: CheckpointMetadata
) -> dict[str, StoredHashes]:
    """Returns each reader's stored hashes by its key, with the increments merged in."""
    if not run_directory.list_steps():  # A new branch has read what its parent has.
        run_directory, _ = run_lookup.parse_branch_from(metadata.settings["branch_from"])
    snapshot, increments = read_hash_files.read_entries(run_directory.path)
    for key, hashes in snapshot.items():
        later_tables = [increment[key] for increment in increments if key in increment]
        tables = list(map(cache_entries.decode_arrays, [hashes["table"], *later_tables]))
        merged = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        hashes["table"] = cache_entries.encode_arrays(merged)
    return snapshot


def _find_difference(
    readers_and_hashes: Sequence[tuple[CheckedReader, StoredHashes]],
) -> str | None:
    """Returns the error message for the first reader whose data has changed, if there is one."""
    unverified_names = []
    for reader, hashes in readers_and_hashes:
        try:
            if not reader.verify_hashes(hashes):
                unverified_names.append(reader.name)
        except InputError as error:
            return str(error)
    if unverified_names:
        log.warning(
            "%d shard(s), such as %s, were copied or modified since the checkpoint. A block that "
            "the run has read before is checked whenever it is read.",
            len(unverified_names),
            unverified_names[0],
        )
    return None
