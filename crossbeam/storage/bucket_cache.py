"""Local copies of a bucket's objects, for readers that map a file into memory."""

import os
from pathlib import Path
from typing import NamedTuple

from crossbeam.storage import checksummed_files, content_hash, disk_cache, paths


class LocalCopy(NamedTuple):
    """A downloaded object in the cache."""

    path: Path
    digest: str  # The `hash_bytes` of its content.


def fetch_copy(file: paths.PathLike) -> LocalCopy:
    """Returns a verified copy of the object's current version, which is downloaded if needed."""
    url = os.fspath(file)
    with paths.translate_storage_errors(url):
        version = _get_version(url)
        path = disk_cache.get_cache_directory("models") / content_hash.hash_json([url, version])
        checksum_path = path.with_suffix(".checksum")
        digest = checksummed_files.read_entry(checksum_path)
        if digest is not None and _hash_file(path) == digest:
            return LocalCopy(path, digest)
        digest = _download(url, path)
        if _get_version(url) == version:  # Otherwise the object changed during the download.
            checksummed_files.write_entry(checksum_path, digest)
    return LocalCopy(path, digest)


def _get_version(url: str) -> list[str]:
    """Returns values that change with each write, even within one tick of the modification time."""
    info = paths.get_filesystem(url).info(url)
    return [str(info.get(key)) for key in ("size", "generation", "md5Hash", "crc32c", "ETag")]


def _hash_file(path: Path) -> str | None:
    """Returns the hash of the file's content, or None if it doesn't exist."""
    try:
        with path.open("rb") as stream:
            return content_hash.hash_stream(stream)
    except FileNotFoundError:
        return None


def _download(url: str, path: Path) -> str:
    """Copies the object to `path`, and returns the digest of the bytes that were received."""
    hasher = content_hash.create_hasher()
    with paths.open_bytes(url) as source, paths.open_atomic_writer(path) as destination:
        while block := source.read(content_hash.STREAM_BLOCK_BYTES):
            hasher.update(block)
            destination.write(block)
    return hasher.hexdigest()
