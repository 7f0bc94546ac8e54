"""Content hashes: the only module that chooses a hash function.

Stored runs and caches hold these values, so changing one is a change of format.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import IO

import numpy as np
import xxhash
from numpy.typing import ArrayLike

STREAM_BLOCK_BYTES = 2**22


def hash_json(value: object) -> str:
    """Returns the hash of a JSON-serializable `value`. The order of its keys has no effect."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def hash_bytes(content: bytes) -> str:
    """Returns the 128-bit hash of `content`, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(content)


def create_hasher() -> xxhash.xxh3_128:
    """Returns an incremental hasher whose `hexdigest()` equals `hash_bytes` of its input."""
    return xxhash.xxh3_128()


def create_block_hasher(content: bytes | memoryview = b"") -> xxhash.xxh3_64:
    """Returns a 64-bit hasher, for tables that hold one hash per block or per document."""
    return xxhash.xxh3_64(content)


def hash_stream(stream: IO[bytes]) -> str:
    """Returns `hash_bytes` of the rest of `stream`, in constant memory."""
    hasher = create_hasher()
    while block := stream.read(STREAM_BLOCK_BYTES):
        hasher.update(block)
    return hasher.hexdigest()


def hash_arrays(arrays: Iterable[ArrayLike]) -> str:
    """Returns the hash of each array's element count and elements, in order."""
    hasher = create_hasher()
    for array in map(np.asarray, arrays):
        hasher.update(array.size.to_bytes(8, "little"))
        if array.dtype.hasobject:
            # An object array's buffer holds addresses, which differ between processes.
            elements = [
                element if isinstance(element, str) else type(element).__name__
                for element in array.flat
            ]
            hasher.update(repr(elements).encode())
        else:
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def compute_sha256(content: bytes) -> str:
    """Returns the SHA-256 of `content`, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Returns a 64-bit hash of each row of integers. The row length must be a power of two."""
    hashes = rows.astype(np.uint64)
    while hashes.shape[1] > 1:
        hashes = _combine_hashes(hashes[:, 0::2], hashes[:, 1::2])
    return hashes[:, 0]


def hash_sliding_windows(values: np.ndarray, width: int) -> np.ndarray:
    """Returns `hash_rows` of every `width` consecutive `values`, in log2(`width`) passes."""
    hashes = values.astype(np.uint64)
    span = 1
    while span < width:
        hashes = _combine_hashes(hashes[:-span], hashes[span:])
        span *= 2
    return hashes


def _combine_hashes(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    combined = left * np.uint64(0x9E3779B97F4A7C15)
    combined += right
    combined ^= combined >> np.uint64(32)
    combined *= np.uint64(0xD6E8FEB86659FD93)
    return combined
