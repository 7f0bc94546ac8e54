"""Content hashes of files, cached until a file's metadata changes."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from crossbeam.data import cache_entries, formats
from crossbeam.data.prefetch import prefetch
from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache, paths
from crossbeam.storage.content_hash import hash_json, hash_stream

# The resolution of file timestamps: the worst case, and where fractions of a second are stored.
COARSE_TICK_SECONDS = 2
FINE_TICK_SECONDS = 0.02
MAX_REPORTED_CHANGES = 3

# fsspec's metadata of each file in a directory, by file name. The keys depend on the file system.
type _Listing = dict[str, dict[str, Any]]


class FileStamp(NamedTuple):
    """Metadata that changes whenever a file's content does."""

    path: str
    size: int
    version: object  # The inode and modification time, or a remote object's generation or ETag.
    change_time: float  # `st_ctime`, or 0 for a remote object.


def hash_files(files: Sequence[paths.PathLike], decompressed: bool = False) -> dict[str, str]:
    """Returns the content hash of each file, by path.

    No file is read if an earlier call hashed the same list and all stamps are unchanged.

    Args:
        files: Local paths or URLs.
        decompressed: Whether to hash the content of a compressed file after decompression.

    Raises:
        InputError: A file is missing or unreadable.
    """
    file_paths = [os.fspath(file) for file in files]
    try:
        return _load_or_compute_hashes(file_paths, decompressed)
    except (PermissionError, FileNotFoundError) as error:
        if error.filename not in file_paths:
            raise
        raise InputError(f"{error.filename}: {error.strerror}") from None


def _load_or_compute_hashes(files: Sequence[str], decompressed: bool) -> dict[str, str]:
    stamps = get_file_stamps(files)
    cache_key = hash_json([stamps, "decompressed"] if decompressed else stamps)
    entry_path = disk_cache.get_cache_directory("digests") / cache_key
    with cache_entries.open_entry(entry_path) as cached_hashes:
        if cached_hashes is not None:
            return dict(cached_hashes)
        # A file written within the last timestamp tick could change again and keep its stamp.
        cutoff_time = time.time() - COARSE_TICK_SECONDS
        is_cacheable = all(stamp.change_time < cutoff_time for stamp in stamps)
        results = prefetch(
            lambda index: _hash_file(files[index], decompressed), range(len(files)), workers=0
        )
        hashes = dict(zip(files, results, strict=True))
        if is_cacheable:
            checksummed_files.write_entry(entry_path, hashes)
    return hashes


def _hash_file(path: str, decompressed: bool) -> str:
    if path.startswith(paths.HUB_DATASET_PREFIX) and not decompressed:
        # The hub publishes a content hash, which saves a download.
        return str(paths.get_filesystem(path).info(path)["blob_id"])
    open_file = formats.open_decompressed if decompressed else paths.open_bytes
    with open_file(path) as stream:
        return hash_stream(stream)


def validate_unchanged(expected_hashes: Mapping[str, str]) -> None:
    """Raises InputError unless each file still has its hash in `expected_hashes`.

    Call this before caching anything that was derived from the files under those hashes.
    """
    for path, actual_hash in hash_files(list(expected_hashes)).items():
        if actual_hash != expected_hashes[path]:
            raise InputError(
                f"{path} changed while it was being read; rerun once it is completely written"
            )


def wait_for_timestamp_tick(stamps: Sequence[FileStamp]) -> None:
    """Sleeps until any further write to the files is certain to change their stamps."""
    latest_change_time = max(stamp.change_time for stamp in stamps)
    # A change time with no fraction comes from a file system that stores only seconds.
    tick_seconds = FINE_TICK_SECONDS if latest_change_time % 1 else COARSE_TICK_SECONDS
    if latest_change_time > time.time() - COARSE_TICK_SECONDS:
        time.sleep(tick_seconds)


def get_file_stamps(files: Sequence[str]) -> list[FileStamp]:
    """Returns the stamp of each file, without reading any content."""
    # Listing a bucket's directory takes one request, instead of one for each file.
    list_directory = functools.cache(_list_remote_directory)
    return [_get_file_stamp(path, list_directory) for path in files]


def _list_remote_directory(directory: str) -> _Listing:
    entries = paths.get_filesystem(directory).ls(directory, detail=True)
    return {info["name"].rpartition("/")[2]: info for info in entries if info["type"] == "file"}


def _get_file_stamp(path: str, list_directory: Callable[[str], _Listing]) -> FileStamp:
    if paths.is_remote(path):
        directory, _, name = path.rpartition("/")
        info = list_directory(directory)[name]
        version = info.get("generation") or info.get("ETag") or info["blob_id"]
        return FileStamp(path, info["size"], version, change_time=0)
    stat = os.stat(path)
    return FileStamp(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns), stat.st_ctime)


def describe_difference(old_hashes: Mapping[str, str], new_hashes: Mapping[str, str]) -> str:
    """Returns a phrase for an error message that explains why two data sets differ.

    It names the files that were changed, added or removed; a renamed file is none of those.

    Args:
        old_hashes: The hash of each file of the earlier data set, by path.
        new_hashes: The same for the current one.
    """
    changes = _list_file_changes(old_hashes, new_hashes)
    if changes:
        summary = ", ".join(changes[:MAX_REPORTED_CHANGES])
        if len(changes) > MAX_REPORTED_CHANGES:
            summary += f" and {len(changes) - MAX_REPORTED_CHANGES} more"
        return summary
    if not new_hashes:
        return "the examples differ"
    first_path = next(iter(new_hashes))
    subject = first_path
    if len(new_hashes) > 1:
        subject += f" and {len(new_hashes) - 1} more"
    if formats.get_format(first_path) == "tokens":
        # The hash of a token shard covers only its first and last bytes.
        return f"{subject}: the tokens were edited, or are ordered, split or read differently"
    return f"{subject}: the content is the same, but is ordered, split or read differently"


def _list_file_changes(old_hashes: Mapping[str, str], new_hashes: Mapping[str, str]) -> list[str]:
    old_contents = set(old_hashes.values())
    new_contents = set(new_hashes.values())
    changes = []
    for path, content_hash in new_hashes.items():
        if content_hash not in old_contents:
            changes.append(f"{path} changed" if path in old_hashes else f"{path} is new")
    for path, content_hash in old_hashes.items():
        if content_hash not in new_contents and path not in new_hashes:
            changes.append(f"{path} was removed")
    return changes
