"""Reads a large token shard in blocks, and checks each against the run's first read of it.

A stamp is a `FileStamp`: metadata, such as size and modification time, that changes with a file.
"""

from collections.abc import Iterable

from crossbeam.data import cache_entries, file_hashes
from crossbeam.data.cache_entries import Arrays
from crossbeam.data.prefetch import MAX_CONCURRENT_REQUESTS, prefetch
from crossbeam.data.read_hashes import ReadHashTable, StoredHashes
from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.content_hash import create_block_hasher, hash_json

BLOCK_BYTES = 2**16
# The startup budget: the most bytes of one source's shards that are read before training.
LOCAL_START_BYTES = 2**32
REMOTE_START_BYTES = 2**28


class ShardBlockReader:
    """Implements `read_hashes.CheckedReader` for one shard."""

    def __init__(self, stamp: file_hashes.FileStamp, key: str, source_bytes: int) -> None:
        """Reads nothing yet.

        Args:
            stamp: The shard's path, size and version.
            key: The key under which the run stores this shard's hashes.
            source_bytes: The total size of the source's shards, which share the startup budget.
        """
        self.file, self.size = stamp[:2]
        self.key = key
        self.name = self.file
        self.is_active = True
        self._stamp = stamp
        self._block_count = -(-self.size // BLOCK_BYTES)
        self._table = ReadHashTable(self._block_count)
        self._is_remote = paths.is_remote(self.file)
        budget_bytes = REMOTE_START_BYTES if self._is_remote else LOCAL_START_BYTES
        self._max_startup_blocks = max(1, self._block_count * budget_bytes // source_bytes)
        self._is_within_budget = source_bytes <= budget_bytes

    def read_range(self, start: int, size: int) -> bytes:
        """Returns `size` bytes from the offset `start`.

        Raises:
            InputError: A block in the range has changed since the run first read it.
        """
        return self._read_and_verify(start, size, self._table)

    def hash_blocks_within_budget(self) -> None:
        """Hashes all blocks if the source fits the startup budget, once per version of the file."""
        if not self._is_within_budget:
            return

        def hash_blocks() -> Arrays:
            file_hashes.wait_for_timestamp_tick([self._stamp])
            self._verify_blocks(range(self._block_count), self._table)
            return self._table.to_arrays()

        cache_key = ["blocks", BLOCK_BYTES, self._stamp]
        self._table.load_arrays(cache_entries.load_or_compute(cache_key, hash_blocks))

    def export_hashes(self) -> StoredHashes:
        """Returns the hashes so far, with the stamp of the file that they were checked against."""
        table = cache_entries.encode_arrays(self._table.to_arrays())
        return {"stamp": hash_json(self._stamp), "table": table}

    def take_new_hashes(self) -> Arrays:
        """Returns the hashes that have been recorded since the previous call."""
        return self._table.take_new_arrays()

    def verify_hashes(self, stored: StoredHashes) -> bool:
        """Rereads the blocks in `stored`, up to the startup budget, if the stamp has changed."""
        if stored["stamp"] == hash_json(self._stamp):
            return True
        arrays = cache_entries.decode_arrays(stored["table"])
        expected_table = ReadHashTable(self._block_count)
        expected_table.load_arrays(arrays)
        indices = arrays["indices"]
        if self._is_within_budget:  # Every block has been hashed, so only mismatches are reread.
            indices = indices[self._table.hashes[indices] != arrays["hashes"]]
        stride = max(1, -(-len(indices) // self._max_startup_blocks))
        self._verify_blocks(indices[::stride].tolist(), expected_table)
        return self._is_within_budget

    def adopt_hashes(self, stored: StoredHashes) -> None:
        """Checks all later reads against `stored`."""
        self._table.load_arrays(cache_entries.decode_arrays(stored["table"]))

    def _read_and_verify(self, start: int, size: int, table: ReadHashTable) -> bytes:
        """Returns `size` bytes from `start`, and passes each enclosing block's hash to `table`."""
        first_block = start // BLOCK_BYTES
        aligned_start = first_block * BLOCK_BYTES
        aligned_stop = min(self.size, -(-(start + size) // BLOCK_BYTES) * BLOCK_BYTES)
        content = paths.read_range(self.file, aligned_start, aligned_stop - aligned_start)
        if len(content) < aligned_stop - aligned_start:
            raise InputError(f"{self.file} has been truncated since the run started")
        for index, offset in enumerate(range(0, len(content), BLOCK_BYTES), first_block):
            block = memoryview(content)[offset : offset + BLOCK_BYTES]
            if not table.record_or_verify(index, create_block_hasher(block).intdigest()):
                raise InputError(
                    f"{self.file} has changed since the run read it, in the {BLOCK_BYTES} bytes "
                    f"from byte {index * BLOCK_BYTES}; restore the file, or use "
                    "--allow_change=data.train"
                )
        return content[start - aligned_start : start - aligned_start + size]

    def _verify_blocks(self, indices: Iterable[int], table: ReadHashTable) -> None:
        """Reads the blocks at `indices`, concurrently if they are remote, and checks them."""

        def verify_block(index: int) -> None:
            self._read_and_verify(index * BLOCK_BYTES, 1, table)

        if self._is_remote:
            list(prefetch(verify_block, indices, MAX_CONCURRENT_REQUESTS))
        else:
            for index in indices:
                verify_block(index)
