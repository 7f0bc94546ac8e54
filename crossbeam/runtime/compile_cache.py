"""Checksums for JAX's persistent compile cache.

JAX loads whatever an entry decompresses to, and never overwrites an entry. A corrupt one would
therefore crash, or compute wrong results, at every start.
"""

import contextlib
import logging

from crossbeam.runtime import jax_internals
from crossbeam.storage.content_hash import create_hasher

log = logging.getLogger(__name__)

# Other JAX programs may share the directory, and can't parse an entry that has a checksum.
KEY_SUFFIX = "-checksummed"


def _compute_checksum(key: str, executable: bytes) -> bytes:
    hasher = create_hasher()
    hasher.update(key.encode())
    hasher.update(executable)
    return hasher.hexdigest().encode()


class ChecksummedCache(jax_internals.FileCache):
    """JAX's file cache, in which each entry starts with a line that holds its checksum."""

    def get(self, key: str) -> bytes | None:
        """Returns the entry for `key`, or None if it is missing or corrupt.

        A corrupt entry is deleted, so that JAX stores the executable that it compiles next.
        """
        entry = super().get(key + KEY_SUFFIX)
        if entry is None:
            return None
        checksum, _, executable = entry.partition(b"\n")
        if checksum == _compute_checksum(key, executable):
            return executable
        file = jax_internals.get_cache_entry_path(self, key + KEY_SUFFIX)
        log.info("%s fails its checksum, so the program is compiled again.", file)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            file.unlink()
        return None

    def put(self, key: str, value: bytes) -> None:
        """Stores `value` with its checksum, unless `key` already has an entry."""
        super().put(key + KEY_SUFFIX, _compute_checksum(key, value) + b"\n" + value)


def enable_checksums() -> None:
    """Makes JAX use `ChecksummedCache` in this process, whichever directory is configured."""
    jax_internals.set_file_cache_class(ChecksummedCache)
