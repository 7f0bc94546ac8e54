"""Finds passages that two token sequences share, regardless of document boundaries.

One sequence is reduced to anchors: the hashes of `ANCHOR_TOKENS` tokens at every `stride`-th index.
The other is hashed at every index, which finds any shared passage of `ANCHOR_TOKENS + stride`
tokens.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data.text.token_sequences import TokenSequence
from crossbeam.storage.content_hash import hash_rows, hash_sliding_windows

ANCHOR_TOKENS = 64
# A longer sequence is not searched, and has no anchors.
MAX_SEARCHED_TOKENS = 2**27
# Unrelated texts share passages that are shorter than this, such as headers and quotations.
MIN_LONG_PASSAGE_TOKENS = 512
# Boilerplate may separate two aligned matches of one passage by this many strides.
MAX_GAP_STRIDES = 8
READ_CHUNK_TOKENS = 2**22
HASH_CHUNK_TOKENS = 2**16
FILTER_BITS = 24

# The start positions and the stop positions of spans in a token stream.
type Spans = tuple[np.ndarray, np.ndarray]


class Anchors(NamedTuple):
    """The hashes of `ANCHOR_TOKENS` tokens at every `stride`-th index of a sequence."""

    hashes: np.ndarray
    stride: int


class Matches(NamedTuple):
    """Runs of matching anchors, as spans of indices in the searched sequence."""

    starts: np.ndarray
    stops: np.ndarray
    anchor_count: int  # The number of distinct anchors that matched.

    def select_long_passages(self) -> "Matches":
        """Returns the runs of at least `MIN_LONG_PASSAGE_TOKENS` tokens."""
        is_long = self.stops - self.starts >= MIN_LONG_PASSAGE_TOKENS
        return Matches(self.starts[is_long], self.stops[is_long], self.anchor_count)


def compute_anchors(tokens: TokenSequence, max_count: int) -> Anchors:
    """Returns at most `max_count` evenly spaced anchors of `tokens`."""
    if not ANCHOR_TOKENS <= len(tokens) <= MAX_SEARCHED_TOKENS:
        return Anchors(np.zeros(0, np.uint64), 1)
    window_count = len(tokens) - ANCHOR_TOKENS + 1
    stride = -(-window_count // max_count)
    anchors_per_chunk = min(READ_CHUNK_TOKENS // stride, HASH_CHUNK_TOKENS // ANCHOR_TOKENS)
    chunk_tokens = stride * max(1, anchors_per_chunk)
    hashes = []
    for start in range(0, window_count, chunk_tokens):
        chunk = tokens[start : start + chunk_tokens + ANCHOR_TOKENS - 1]
        windows = np.lib.stride_tricks.sliding_window_view(chunk, ANCHOR_TOKENS)
        hashes.append(hash_rows(windows[::stride]))
    return Anchors(np.concatenate(hashes), stride)


def select_unique_anchors(anchors: Anchors) -> Anchors:
    """Returns the anchors that occur once. Text that repeats is boilerplate, not an excerpt."""
    hashes, counts = np.unique(anchors.hashes, return_counts=True)
    return anchors._replace(hashes=hashes[counts == 1])


def find_matches(tokens: TokenSequence, anchors: Anchors) -> Matches:
    """Returns the spans of `tokens` in which `anchors` occur at most one stride apart."""
    sorted_hashes = np.unique(anchors.hashes)
    is_matched = np.zeros(len(sorted_hashes), bool)
    max_gap = max(anchors.stride, ANCHOR_TOKENS)
    run_firsts = [np.zeros(0, np.int64)]
    run_lasts = [np.zeros(0, np.int64)]
    for token_indices, hash_indices in _search_hashes(tokens, sorted_hashes):
        is_matched[hash_indices] = True
        firsts, lasts = _merge_runs(token_indices, token_indices, max_gap)
        run_firsts.append(firsts)
        run_lasts.append(lasts)
    firsts, lasts = _merge_runs(np.concatenate(run_firsts), np.concatenate(run_lasts), max_gap)
    return Matches(firsts, lasts + ANCHOR_TOKENS, int(is_matched.sum()))


def find_aligned_matches(
    tokens: TokenSequence, sources: Sequence[Anchors], is_templated: bool
) -> tuple[Matches, int]:
    """Finds the anchors that occur once in `tokens`, and joins those with a common offset.

    Texts from one template match in many positions by chance, but only a copy matches at the
    distances that the anchors have in their source.

    Args:
        tokens: The sequence to search.
        sources: The anchors of each sequence to search for, in their original order.
        is_templated: Whether to omit runs that are short enough to match by chance.

    Returns:
        The runs, and an estimate from them of how many non-repeating tokens are shared.
    """
    anchor_counts = [len(source.hashes) for source in sources]
    anchor_strides = np.repeat([source.stride for source in sources], anchor_counts)
    source_indices = np.concatenate([np.arange(count) for count in anchor_counts]) * anchor_strides
    hashes = np.concatenate([source.hashes for source in sources])
    token_indices, anchor_indices = _find_single_occurrences(tokens, hashes)
    if not len(token_indices):
        return Matches(token_indices, token_indices, 0), 0
    offsets = token_indices - source_indices[anchor_indices]
    order = np.lexsort([token_indices, offsets])
    token_indices = token_indices[order]
    strides = anchor_strides[anchor_indices[order]]
    is_far = np.diff(token_indices) > MAX_GAP_STRIDES * np.maximum(strides[1:], ANCHOR_TOKENS)
    is_break = is_far | (np.diff(offsets[order]) != 0)
    run_firsts = np.flatnonzero(np.r_[True, is_break])
    run_sizes = np.diff(run_firsts, append=len(token_indices))
    if is_templated:
        is_copy = (run_sizes > 1) & (run_sizes * strides[run_firsts] >= ANCHOR_TOKENS // 2)
        run_firsts = run_firsts[is_copy]
        run_sizes = run_sizes[is_copy]
    stops = token_indices[run_firsts + run_sizes - 1] + ANCHOR_TOKENS
    matches = Matches(token_indices[run_firsts], stops, int(run_sizes.sum()))
    return matches, int((run_sizes * strides[run_firsts]).sum())


def get_match_spans(tokens: TokenSequence, matches: Matches, stride: int) -> Spans:
    """Returns the stream positions of `matches`, for `TokenWindows.remove_spans`.

    Each span is widened by `stride - 1` tokens, since a passage may end between two anchors.
    """
    starts = np.maximum(matches.starts - (stride - 1), 0)
    stops = np.minimum(matches.stops + (stride - 1), len(tokens))
    return tokens.get_positions(starts), tokens.get_positions(stops - 1) + 1


def _find_single_occurrences(
    tokens: TokenSequence, hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices in `tokens` and in `hashes` of the hashes that match exactly once."""
    sorted_hashes, original_indices = np.unique(hashes, return_index=True)
    match_counts = np.zeros(len(sorted_hashes), np.int64)
    match_indices = np.zeros(len(sorted_hashes), np.int64)
    for token_indices, hash_indices in _search_hashes(tokens, sorted_hashes):
        np.add.at(match_counts, hash_indices, 1)
        match_indices[hash_indices] = token_indices
    is_single = match_counts == 1
    return match_indices[is_single], original_indices[is_single]


def _search_hashes(
    tokens: TokenSequence, sorted_hashes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields, for each chunk, the indices in `tokens` and in `sorted_hashes` of all matches."""
    if not len(sorted_hashes) or len(tokens) > MAX_SEARCHED_TOKENS:
        return
    # A table of the hashes' top bits rejects most windows far faster than a binary search.
    shift = np.uint64(64 - FILTER_BITS)
    may_match = np.zeros(2**FILTER_BITS, bool)
    may_match[sorted_hashes >> shift] = True
    overlap = ANCHOR_TOKENS - 1
    for read_start in range(0, len(tokens) - overlap, READ_CHUNK_TOKENS):
        buffer = tokens[read_start : read_start + READ_CHUNK_TOKENS + overlap]
        for offset in range(0, len(buffer) - overlap, HASH_CHUNK_TOKENS):
            chunk = buffer[offset : offset + HASH_CHUNK_TOKENS + overlap]
            hashes = hash_sliding_windows(chunk, ANCHOR_TOKENS)
            candidates = np.flatnonzero(may_match[(hashes >> shift).view(np.int64)])
            insertion_indices = sorted_hashes.searchsorted(hashes[candidates])
            hash_indices = np.minimum(insertion_indices, len(sorted_hashes) - 1)
            is_match = sorted_hashes[hash_indices] == hashes[candidates]
            yield read_start + offset + candidates[is_match], hash_indices[is_match]


def _merge_runs(
    firsts: np.ndarray, lasts: np.ndarray, max_gap: int
) -> tuple[np.ndarray, np.ndarray]:
    """Merges ascending runs, given by first and last index, that are at most `max_gap` apart."""
    if not len(firsts):
        return firsts, lasts
    is_break = firsts[1:] - lasts[:-1] > max_gap
    return firsts[np.r_[True, is_break]], lasts[np.r_[is_break, True]]
