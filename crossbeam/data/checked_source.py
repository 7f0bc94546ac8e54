"""Detects changes to a source with no fingerprint, by hashing each example when it is read."""

import jax
import numpy as np

from crossbeam.data import cache_entries
from crossbeam.data.read_hashes import UNREAD, ReadHashTable, StoredHashes
from crossbeam.errors import InputError
from crossbeam.storage.content_hash import hash_arrays
from crossbeam.workload import Source

# The hash table takes 4 bytes for each example, although only its written pages are resident.
MAX_EXAMPLES = 2**28


class CheckedSource:
    """Wraps a source that is too slow to hash at startup. Implements `read_hashes.CheckedReader`.

    Attributes:
        source: The wrapped source.
        key: The identity under which checkpoints store the hashes.
        name: A description of the source, for messages.
        is_active: Whether examples are hashed.
    """

    def __init__(self, source: Source, key: str, is_active: bool) -> None:
        self.source = source
        self.key = key
        self.name = f"the training source {type(source).__name__}"
        self.is_active = is_active
        self._hash_table = ReadHashTable(len(source))
        # Only a mismatch with a hash from a checkpoint is an error, so a source with
        # nondeterministic examples can train, although it cannot resume.
        self._restored_hashes = np.zeros(0, np.uint32)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> object:
        """Returns an example, or raises InputError if it differs from its restored hash."""
        example = self.source[index]
        if not self.is_active:
            return example
        content_hash = int(hash_arrays(jax.tree.leaves(example)), 16)
        is_unchanged = self._hash_table.record_or_verify(index, content_hash)
        if not is_unchanged and self._has_restored_hash(index):
            raise InputError(
                f"example {index} of {self.name} has changed since the run read it; restore it, "
                "or use --allow_change=data.train"
            )
        return example

    def _has_restored_hash(self, index: int) -> bool:
        return len(self._restored_hashes) > 0 and self._restored_hashes[index] != UNREAD

    def export_hashes(self) -> StoredHashes:
        """Returns the hashes of the examples that have been read."""
        return {"table": cache_entries.encode_arrays(self._hash_table.to_arrays())}

    def take_new_hashes(self) -> cache_entries.Arrays:
        """Returns the hashes that have been recorded since the previous call."""
        return self._hash_table.take_new_arrays()

    def verify_hashes(self, stored: StoredHashes) -> bool:
        """Returns True: the examples sampled at startup are compared through the fingerprint."""
        return True

    def adopt_hashes(self, stored: StoredHashes) -> None:
        """Verifies all later reads against `stored`."""
        arrays = cache_entries.decode_arrays(stored["table"])
        self._hash_table.load_arrays(arrays)
        restored_table = ReadHashTable(len(self))
        restored_table.load_arrays(arrays)
        self._restored_hashes = restored_table.hashes
        self.is_active = True
