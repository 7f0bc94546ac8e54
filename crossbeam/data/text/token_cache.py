"""Tokenizes text into this machine's cache on first use, and rebuilds an entry that is corrupt."""

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import filelock
import numpy as np

from crossbeam.data import file_hashes, formats
from crossbeam.data.text.token_sequences import DocumentIndex, TokenSequence, TokenWindows
from crossbeam.data.text.token_store import (
    INDEX_SUFFIX,
    SUMMARY_SUFFIX,
    TOKENS_SUFFIX,
    CorruptTokenStoreError,
    PartSummary,
    TokenStore,
)
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache
from crossbeam.storage.content_hash import hash_json

log = logging.getLogger(__name__)

# Part of each entry's key. Increment it when the same files must give a different entry.
FORMAT_VERSION = 5
# Blocks are larger than a prepared store's, since reading a mapped file transfers nothing.
BLOCK_TOKENS = 2**13
PROGRESS_INTERVAL_SECONDS = 5


def load_windows(
    file_digests: dict[str, str], encoder: DocumentEncoder, seq_len: int
) -> TokenWindows:
    """Returns windows over the tokens of some files, which are tokenized unless they are cached.

    Args:
        file_digests: The content hash of each file, in the order in which to read them.
        encoder: Converts the files to tokens.
        seq_len: The number of targets in a window.
    """
    entry = _CacheEntry(file_digests, encoder)
    tokens = TokenSequence(entry.read_tokens, [0], [entry.summary["tokens"]])
    fingerprint = {"content": entry.summary["content"], "files": file_digests}
    return TokenWindows(tokens, seq_len, fingerprint, entry.documents)


class _CacheEntry:
    """One memory-mapped part of the `TokenStore` in the cache, which holds all of the files."""

    summary: PartSummary
    documents: DocumentIndex

    def __init__(self, file_digests: Mapping[str, str], encoder: DocumentEncoder) -> None:
        """Opens the entry, after fetching it from the shared cache or building it if necessary."""
        digests = list(file_digests.values())
        suffixes = list(map(formats.get_suffix, file_digests))
        directory = disk_cache.get_cache_directory("tokens")
        self._file_digests = file_digests
        self._key = hash_json([FORMAT_VERSION, *encoder.cache_key, digests, suffixes])
        self._store = TokenStore(str(directory), encoder, BLOCK_TOKENS)
        self._tokens_path = self._get_path(TOKENS_SUFFIX)
        self._summary_path = self._get_path(SUMMARY_SUFFIX)
        # The shared cache takes the presence of the last file to mean that all are complete.
        self._paths = (self._tokens_path, self._get_path(INDEX_SUFFIX), self._summary_path)
        self._repair_lock = threading.Lock()
        with self._lock_entry():
            with disk_cache.sync_shared_cache(*self._paths):
                if not self._summary_path.exists():
                    self._write_entry()
            if not self._open_entry():
                self._rebuild_entry()

    def read_tokens(self, start: int, stop: int) -> np.ndarray:
        """Returns the tokens from `start` up to `stop`, after repairing the entry if necessary.

        Raises:
            InputError: The entry was corrupt, and the files no longer give the same tokens.
        """
        try:
            return self._read_verified(start, stop)
        except CorruptTokenStoreError:
            self._repair_range(start, stop)
        return self._read_verified(start, stop)

    def _get_path(self, suffix: str) -> Path:
        return Path(self._store.get_path(self._key, suffix))

    def _lock_entry(self) -> filelock.BaseFileLock:
        """Returns the lock that excludes other processes on this machine."""
        return filelock.FileLock(self._get_path(".lock"))

    def _write_entry(self) -> None:
        last_report_time = time.monotonic()

        def log_progress(token_count: int) -> None:
            nonlocal last_report_time
            if time.monotonic() > last_report_time + PROGRESS_INTERVAL_SECONDS:
                last_report_time = time.monotonic()
                log.info("Tokenizing: %s tokens so far", f"{token_count:,}")

        self._store.write_part(
            self._key,
            list(self._file_digests),
            validate_unchanged=lambda: file_hashes.validate_unchanged(self._file_digests),
            report_progress=log_progress,
        )

    def _open_entry(self) -> bool:
        """Opens the entry's files, and returns False if one is missing, truncated or corrupt.

        The blocks of tokens are verified later, as they are read.
        """
        summary = checksummed_files.read_entry(self._summary_path)
        if summary is None or not all(path.exists() for path in self._paths):
            return False
        if self._tokens_path.stat().st_size != self._store.compute_file_size(summary["tokens"]):
            return False
        try:
            self.documents = self._store.read_index(self._key, summary["index"])
        except CorruptTokenStoreError:
            return False
        self.summary = summary
        self._read_verified = self._store.open_part(self._key, memory_map=True)
        return True

    def _rebuild_entry(self) -> None:
        log.warning("The token store %s is corrupt; rebuilding it.", self._tokens_path)
        disk_cache.remove_cache_files(*self._paths)
        with disk_cache.sync_shared_cache(*self._paths):
            self._write_entry()
        self._open_entry()

    def _repair_range(self, start: int, stop: int) -> None:
        """Rebuilds the entry, unless another thread or process has already replaced it."""
        with self._repair_lock, self._lock_entry():
            expected_content = self.summary["content"]
            if not (self._open_entry() and self._is_range_valid(start, stop)):
                self._rebuild_entry()
            if self.summary["content"] != expected_content:
                raise InputError(
                    f"{self._tokens_path} was corrupt, and the text from which it was built has "
                    "changed since the run started; restore the text and start again"
                )

    def _is_range_valid(self, start: int, stop: int) -> bool:
        try:
            self._read_verified(start, stop)
        except CorruptTokenStoreError:
            return False
        return True
