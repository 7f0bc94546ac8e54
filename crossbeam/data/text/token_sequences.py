"""Lazy views of a token stream, and the fixed-length windows over them that are examples.

There are two coordinates. A *position* is an offset in the underlying stream, as a `TokenReader`
takes it. An *index* is an offset in a `TokenSequence`, which may skip parts of that stream.
"""

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from crossbeam.data.hash_sets import compute_membership_mask
from crossbeam.data.read_hashes import CheckedReader
from crossbeam.storage.content_hash import hash_arrays

PADDING_ID = -1
# In a `DocumentIndex`, the hash of a run of tokens that is not a document.
NO_HASH = 0

# Returns the tokens from a start position up to a stop position.
type TokenReader = Callable[[int, int], np.ndarray]


def parse_digests(digests: Iterable[str]) -> np.ndarray:
    """Returns the first 64 bits of each hexadecimal digest, as a `DocumentIndex` holds hashes."""
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def concatenate_readers(readers: Sequence[TokenReader], bounds: Iterable[int]) -> TokenReader:
    """Returns a reader of several streams as one.

    Args:
        readers: The reader of each stream.
        bounds: The position at which each stream starts, and then the end of the last one.
    """
    offsets = list(map(int, bounds))

    def read_tokens(start: int, stop: int) -> np.ndarray:
        reader_index = bisect.bisect_right(offsets, start) - 1
        chunks = []
        while start < stop:
            offset = offsets[reader_index]
            chunk_stop = min(stop, offsets[reader_index + 1])
            if chunk_stop > start:
                chunks.append(readers[reader_index](start - offset, chunk_stop - offset))
            reader_index += 1
            start = chunk_stop
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    return read_tokens


class TokenSequence:
    """The concatenation of disjoint, ascending spans of a token stream. Slicing reads tokens.

    >>> TokenSequence(np.arange, starts=[0, 10], stops=[3, 12])[:].tolist()
    [0, 1, 2, 10, 11]

    Attributes:
        read: The reader of the underlying stream.
        starts: The first position of each span. Empty spans are dropped.
        stops: The position after each span.
    """

    def __init__(self, read: TokenReader, starts: ArrayLike, stops: ArrayLike) -> None:
        starts = np.asarray(starts, np.int64)
        stops = np.asarray(stops, np.int64)
        is_nonempty = starts < stops
        self.read = read
        self.starts = starts[is_nonempty]
        self.stops = stops[is_nonempty]
        # The index at which each span starts, and then the sequence's length.
        self._span_indices = np.concatenate([[0], np.cumsum(self.stops - self.starts)])

    def __len__(self) -> int:
        return int(self._span_indices[-1])

    def __getitem__(self, indices: slice) -> np.ndarray:
        start, stop, _ = indices.indices(len(self))
        span = int(self._span_indices.searchsorted(start, "right")) - 1
        chunks = []
        while start < stop:
            shift = self.starts[span] - self._span_indices[span]
            chunk_stop = min(stop, self._span_indices[span + 1])
            chunks.append(self.read(int(start + shift), int(chunk_stop + shift)))
            span += 1
            start = chunk_stop
        if len(chunks) == 1:
            return chunks[0]
        return np.concatenate([*chunks, np.zeros(0, np.uint8)])

    def select_range(self, start: int, stop: int) -> "TokenSequence":
        """Returns the tokens from index `start` up to index `stop`, without reading them."""
        shifts = self.starts - self._span_indices[:-1]
        bounds = np.clip(self._span_indices, start, stop)
        return TokenSequence(self.read, bounds[:-1] + shifts, bounds[1:] + shifts)

    def get_positions(self, indices: np.ndarray) -> np.ndarray:
        """Returns the stream position of each of `indices`."""
        spans = self._span_indices.searchsorted(indices, "right") - 1
        return self.starts[spans] + indices - self._span_indices[spans]

    def remove_spans(self, starts: np.ndarray, stops: np.ndarray) -> "TokenSequence":
        """Returns the sequence without the spans between these ascending stream positions."""
        bounds = np.unique(np.concatenate([self.starts, self.stops, starts, stops]))
        is_present = _compute_coverage_mask(bounds[:-1], self.starts, self.stops)
        is_retained = is_present & ~_compute_coverage_mask(bounds[:-1], starts, stops)
        return TokenSequence(self.read, bounds[:-1][is_retained], bounds[1:][is_retained])


def _compute_coverage_mask(
    positions: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Returns which `positions` lie in a span, given the spans' sorted `starts` and `stops`."""
    return starts.searchsorted(positions, "right") > stops.searchsorted(positions, "right")


@dataclasses.dataclass(frozen=True)
class DocumentIndex:
    """The division of a token stream into documents.

    Attributes:
        bounds: The position at which each document starts, and then the end of the stream.
        hashes: A 64-bit hash of each document's tokens.
    """

    bounds: np.ndarray
    hashes: np.ndarray

    def compute_overlap_mask(self, tokens: TokenSequence) -> np.ndarray:
        """Returns which documents have at least one token in `tokens`."""
        span_count_changes = np.zeros(len(self.bounds), np.int32)
        np.add.at(span_count_changes, self.bounds.searchsorted(tokens.starts, "right") - 1, 1)
        np.add.at(span_count_changes, self.bounds.searchsorted(tokens.stops), -1)
        return span_count_changes.cumsum()[:-1] > 0


@dataclasses.dataclass(frozen=True)
class TokenWindows:
    """A data source whose examples are consecutive windows of `seq_len + 1` tokens.

    Windows overlap by one token, so every token but the first is a target exactly once. The last
    window is filled with `PADDING_ID`.

    Attributes:
        tokens: The tokens that the windows cover.
        seq_len: The number of targets in a window.
        fingerprint: `content` identifies the tokens, and `files` maps each file to its digest.
        documents: The documents of the underlying stream. For shards, each file is one.
        remote: Whether reading an example takes a network request.
        subdocuments: For shards that are small enough to scan, the documents inside the files.
        read_raw: Reads as `tokens.read` does, but does not check ids against the vocabulary.
        checked_readers: The readers whose hashes the run stores with its checkpoints.
    """

    tokens: TokenSequence
    seq_len: int
    fingerprint: dict[str, Any]
    documents: DocumentIndex
    remote: bool = False
    subdocuments: DocumentIndex | None = None
    read_raw: TokenReader | None = None
    checked_readers: Sequence[CheckedReader] = ()

    @property
    def raw_tokens(self) -> TokenSequence:
        """The same tokens with no vocabulary check, for hashing rather than for a model."""
        read = self.read_raw or self.tokens.read
        return TokenSequence(read, self.tokens.starts, self.tokens.stops)

    @property
    def document_indexes(self) -> list[DocumentIndex]:
        """Every division of the stream into documents, with the finest last."""
        if self.subdocuments is None:
            return [self.documents]
        return [self.documents, self.subdocuments]

    @property
    def cache_key(self) -> list[object]:
        """A key for anything that is derived from the tokens and their documents."""
        document_counts = [len(documents.hashes) for documents in self.document_indexes]
        return [self.fingerprint["content"], document_counts]

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.seq_len)

    def __getitem__(self, index: int) -> np.ndarray:
        start = range(len(self))[index] * self.seq_len
        tokens = self.tokens[start : start + self.seq_len + 1]
        window = np.full(self.seq_len + 1, PADDING_ID, np.int32)
        window[: len(tokens)] = tokens
        return window

    def select_range(self, start: int, stop: int) -> Self:
        """Returns the windows over the tokens from index `start` up to index `stop`."""
        return self._replace_tokens(self.tokens.select_range(start, stop), f"[{start}:{stop}]")

    def remove_spans(self, starts: np.ndarray, stops: np.ndarray) -> Self:
        """Returns the windows without these spans of stream positions, which may overlap.

        If the spans hold none of the tokens, the result is `self`.
        """
        if not len(starts):
            return self
        tokens = self.tokens.remove_spans(np.sort(starts), np.sort(stops))
        if len(tokens) == len(self.tokens):
            return self
        return self._replace_tokens(tokens, f"-{hash_arrays([tokens.starts, tokens.stops])}")

    def get_document_hashes(self, excluding: Self | None = None) -> np.ndarray:
        """Returns the hashes of the documents that have a token in the windows.

        Args:
            excluding: Windows over the same stream. A document that reaches into them is omitted.
        """
        return self.documents.hashes[self._compute_document_mask(excluding)]

    def remove_documents(self, hashes: np.ndarray, excluding: Self | None = None) -> Self:
        """Returns the windows without the documents that have one of `hashes`.

        Args:
            hashes: The hashes of the documents to remove.
            excluding: Windows over the same stream. A document that reaches into them is retained.
        """
        has_hash = compute_membership_mask(self.documents.hashes, hashes)
        indices = np.flatnonzero(has_hash & self._compute_document_mask(excluding))
        if not len(indices):
            return self
        bounds = self.documents.bounds
        tokens = self.tokens.remove_spans(bounds[indices], bounds[indices + 1])
        return self._replace_tokens(tokens, f"-{hash_arrays([indices])}")

    def _compute_document_mask(self, excluding: Self | None) -> np.ndarray:
        """Returns which documents have a token in these windows and none in `excluding`."""
        mask = self.documents.compute_overlap_mask(self.tokens)
        if excluding is None:
            return mask
        return mask & ~self.documents.compute_overlap_mask(excluding.tokens)

    def _replace_tokens(self, tokens: TokenSequence, fingerprint_suffix: str) -> Self:
        content = self.fingerprint["content"] + fingerprint_suffix
        fingerprint = self.fingerprint | {"content": content}
        return dataclasses.replace(self, tokens=tokens, fingerprint=fingerprint)
