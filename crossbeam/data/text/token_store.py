"""Writes and reads tokenized text, with checksums.

A store is a directory of parts. A part holds the tokens of some files, in three files of its own:

- `KEY.tokens`: blocks of tokens, each followed by its checksum, so that one read returns both;
- `KEY.npz`: the `DocumentIndex`;
- `KEY.json`: the `PartSummary`. It is written last, so a part that has one is complete.

The caller chooses the directory and divides the files into parts. `prepared_store.py` writes many
parts beside the data, and `token_cache.py` writes one in this machine's cache.
"""

import dataclasses
import functools
import io
import mmap
import os
from collections.abc import Callable, Sequence
from typing import IO, TypedDict

import numpy as np

from crossbeam.data.text.token_sequences import DocumentIndex, TokenReader
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, paths
from crossbeam.storage.content_hash import create_block_hasher, create_hasher, hash_bytes

TOKENS_SUFFIX = ".tokens"
INDEX_SUFFIX = ".npz"
SUMMARY_SUFFIX = ".json"
CHECKSUM_BYTES = 8
WRITE_BUFFER_BYTES = 2**20

# Returns a number of bytes from an offset in a file, or fewer if the file ends sooner.
type _RangeReader = Callable[[int, int], bytes | memoryview]


class PartSummary(TypedDict):
    """The content of `KEY.json`."""

    tokens: int  # The token count.
    has_end_token: bool  # As in `StreamSummary`.
    documents: int  # The document count.
    content: str  # The hash of all tokens.
    index: str  # The hash of `KEY.npz`.


class CorruptTokenStoreError(InputError):
    """A file of a token store does not match its checksum."""


@dataclasses.dataclass(frozen=True)
class TokenStore:
    """A directory of tokenized parts.

    Attributes:
        directory: A local directory, or one in a bucket.
        encoder: Converts files to tokens.
        block_tokens: The number of tokens under one checksum.
    """

    directory: str
    encoder: DocumentEncoder
    block_tokens: int

    def get_path(self, key: str, suffix: str) -> str:
        """Returns the path of one file of the part `key`."""
        return f"{self.directory}/{key}{suffix}"

    def write_part(
        self,
        key: str,
        files: Sequence[str],
        *,
        validate_unchanged: Callable[[], None],
        is_continuation: bool = False,
        report_progress: Callable[[int], None] | None = None,
    ) -> None:
        """Tokenizes `files` into the part `key`. After a crash, the part has no summary.

        Args:
            key: The part's name, which the caller derives from the content of `files`.
            files: Text files or tables.
            validate_unchanged: Raises if `files` no longer have that content. It is called after
                they have been read, and before anything is committed.
            is_continuation: Whether a separator precedes the first document, so that the part can
                follow another.
            report_progress: Receives the number of tokens so far, after each write to the file.
        """
        tokens_path = self.get_path(key, TOKENS_SUFFIX)
        paths.remove_partial_files(tokens_path)
        with paths.open_atomic_writer(tokens_path) as stream:
            writer = _BlockWriter(stream, self.encoder.dtype, self.block_tokens, report_progress)
            documents, has_end_token = self.encoder.encode_files(
                files, writer.write, is_continuation
            )
            writer.close()
            validate_unchanged()
        summary = PartSummary(
            tokens=int(documents.bounds[-1]),
            has_end_token=has_end_token,
            documents=len(documents.hashes),
            content=writer.content_hasher.hexdigest(),
            index=self.write_index(key, documents),
        )
        checksummed_files.write_entry(self.get_path(key, SUMMARY_SUFFIX), summary)

    def write_index(self, key: str, documents: DocumentIndex) -> str:
        """Writes `KEY.npz`, and returns its hash."""
        buffer = io.BytesIO()
        np.savez(buffer, bounds=documents.bounds, hashes=documents.hashes)
        content = buffer.getvalue()
        paths.write_atomically(self.get_path(key, INDEX_SUFFIX), content)
        return hash_bytes(content)

    def read_index(self, key: str, expected_hash: str) -> DocumentIndex:
        """Returns the content of `KEY.npz`.

        Raises:
            CorruptTokenStoreError: The file does not have `expected_hash`.
        """
        path = self.get_path(key, INDEX_SUFFIX)
        with paths.open_bytes(path) as stream:
            content = stream.read()
        if hash_bytes(content) != expected_hash:
            raise _create_corruption_error(path)
        return DocumentIndex(**np.load(io.BytesIO(content)))

    def compute_file_size(self, token_count: int) -> int:
        """Returns the size in bytes of a `KEY.tokens` file that holds `token_count` tokens."""
        block_count = -(-token_count // self.block_tokens)
        return token_count * self.encoder.dtype.itemsize + block_count * CHECKSUM_BYTES

    def open_part(self, key: str, memory_map: bool = False) -> TokenReader:
        """Returns a reader of the part's tokens, which verifies every block that it reads.

        The reader raises `CorruptTokenStoreError` if a block is corrupt or missing.

        Args:
            key: The part's name.
            memory_map: Whether to map the file now, which must be local. Otherwise the file is
                not accessed until it is read, and each read is one request.
        """
        path = self.get_path(key, TOKENS_SUFFIX)
        read_range = _map_file(path) if memory_map else functools.partial(paths.read_range, path)
        dtype = self.encoder.dtype
        block_tokens = self.block_tokens
        stride = self.compute_file_size(block_tokens)

        def read_tokens(start: int, stop: int) -> np.ndarray:
            first_block = start // block_tokens
            block_count = -(-stop // block_tokens) - first_block
            stored = read_range(first_block * stride, block_count * stride)
            tokens = np.frombuffer(_verify_blocks(stored, stride, path), dtype)
            offset = first_block * block_tokens
            if offset + len(tokens) < stop:
                raise _create_corruption_error(path)
            return tokens[start - offset : stop - offset]

        return read_tokens


class _BlockWriter:
    """Divides a token stream into blocks, and writes each with its checksum."""

    def __init__(
        self,
        stream: IO[bytes],
        dtype: np.dtype[np.unsignedinteger],
        block_tokens: int,
        report_progress: Callable[[int], None] | None,
    ) -> None:
        self.content_hasher = create_hasher()
        self._stream = stream
        self._token_bytes = dtype.itemsize
        self._block_bytes = block_tokens * dtype.itemsize
        self._report_progress = report_progress
        self._buffer = bytearray()
        self._token_count = 0

    def write(self, content: bytes) -> None:
        """Appends `content` to the stream."""
        self._buffer += content
        if len(self._buffer) > WRITE_BUFFER_BYTES:
            self._flush_bytes(len(self._buffer) // self._block_bytes * self._block_bytes)

    def close(self) -> None:
        """Writes the buffered blocks, of which the last may be short."""
        self._flush_bytes(len(self._buffer))

    def _flush_bytes(self, byte_count: int) -> None:
        """Writes the first `byte_count` buffered bytes as blocks, each with its checksum."""
        content = memoryview(self._buffer[:byte_count])
        del self._buffer[:byte_count]
        self.content_hasher.update(content)
        stored: list[bytes | memoryview] = []
        for start in range(0, byte_count, self._block_bytes):
            block = content[start : start + self._block_bytes]
            stored += [block, create_block_hasher(block).digest()]
        self._stream.write(b"".join(stored))
        self._token_count += byte_count // self._token_bytes
        if self._report_progress:
            self._report_progress(self._token_count)


def _verify_blocks(stored: bytes | memoryview, stride: int, path: str) -> bytes | memoryview:
    """Returns the tokens in `stored`, which holds a block and its checksum every `stride` bytes."""
    view = memoryview(stored)
    blocks = []
    for start in range(0, len(view), stride):
        entry = view[start : start + stride]
        block = entry[:-CHECKSUM_BYTES]
        if create_block_hasher(block).digest() != entry[-CHECKSUM_BYTES:]:
            raise _create_corruption_error(path)
        blocks.append(block)
    return blocks[0] if len(blocks) == 1 else b"".join(blocks)


def _map_file(path: str) -> _RangeReader:
    """Returns a reader of the local file `path` that makes no system call and no copy."""
    view = memoryview(b"")
    if os.path.getsize(path):  # An empty file cannot be mapped.
        with open(path, "rb") as stream:
            view = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    return lambda offset, size: view[offset : offset + size]


def _create_corruption_error(path: str) -> CorruptTokenStoreError:
    stem = path.rpartition(".")[0]
    return CorruptTokenStoreError(f"{path} is corrupt; delete {stem}.* and run crossbeam prepare")
