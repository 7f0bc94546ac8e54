"""Hashes of data that is too large to hash at startup, recorded as the run reads it.

The run stores them with each checkpoint, and a resumed run checks its reads against them.
"""

import array
from typing import Protocol

import numpy as np

from crossbeam.data.cache_entries import Arrays

# The entry of a unit that has not been read. No recorded hash has this value.
UNREAD = 0

# The hashes of one reader, as the run stores them in JSON.
type StoredHashes = dict[str, str]


class ReadHashTable:
    """A 32-bit hash for each unit of data, such as a block or an example, that has been read."""

    def __init__(self, unit_count: int) -> None:
        self.hashes = np.zeros(unit_count, np.uint32)
        self._new_indices = array.array("I")

    def record_or_verify(self, index: int, content_hash: int) -> bool:
        """Records the hash of unit `index` on its first read, and returns whether it matches."""
        short_hash = content_hash % (2**32 - 1) + 1
        if self.hashes[index] == UNREAD:
            self.hashes[index] = short_hash
            self._new_indices.append(index)
        return bool(self.hashes[index] == short_hash)

    def to_arrays(self) -> Arrays:
        """Returns the indices and hashes of the units that have been read."""
        indices = np.flatnonzero(self.hashes)
        return {"indices": indices.astype(np.uint32), "hashes": self.hashes[indices]}

    def take_new_arrays(self) -> Arrays:
        """Returns the part of `to_arrays` that has been recorded since the previous call."""
        indices = np.array(self._new_indices[:], np.uint32)
        del self._new_indices[: len(indices)]  # Other threads may have appended more meanwhile.
        return {"indices": indices, "hashes": self.hashes[indices]}

    def load_arrays(self, arrays: Arrays) -> None:
        """Replaces the entries of the units in `arrays`, a result of `to_arrays`."""
        self.hashes[arrays["indices"]] = arrays["hashes"]


class CheckedReader(Protocol):
    """A reader that checks its reads against hashes, which the run stores.

    Attributes:
        key: The identity of the data, as far as it can be computed at startup.
        name: The data's name in messages.
        is_active: Whether the reader records hashes.
    """

    key: str
    name: str
    is_active: bool

    def export_hashes(self) -> StoredHashes:
        """Returns all hashes that have been recorded."""

    def take_new_hashes(self) -> Arrays:
        """Returns `ReadHashTable.take_new_arrays` of the table that `export_hashes` encodes."""

    def verify_hashes(self, stored: StoredHashes) -> bool:
        """Compares the data with `stored`, within a limit on the reads at startup.

        Returns:
            False if the data may have been written to, and was only partly compared.

        Raises:
            InputError: The data has changed.
        """

    def adopt_hashes(self, stored: StoredHashes) -> None:
        """Checks all later reads against `stored`."""
