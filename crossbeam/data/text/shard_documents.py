"""Finds the documents inside a token shard, which the tokenizer's BOS and EOS tokens delimit."""

import numpy as np

from crossbeam.data.text.token_sequences import NO_HASH, DocumentIndex, TokenSequence
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.storage.content_hash import create_block_hasher

CHUNK_TOKENS = 2**22
# Runs of up to this many tokens between delimiters are equal by chance, so are not compared.
MIN_DOCUMENT_TOKENS = 4


def index_documents(
    shard: TokenSequence, encoder: DocumentEncoder, vocab_size: int
) -> DocumentIndex:
    """Returns a partition of `shard` into documents.

    A document has the hash that it would have in a text file. Documents that are too short to
    compare, and repeated delimiters, are entries with `NO_HASH`.
    """
    tokens = np.empty(len(shard), np.min_scalar_type(vocab_size - 1))
    for start in range(0, len(shard), CHUNK_TOKENS):
        tokens[start : start + CHUNK_TOKENS] = shard[start : start + CHUNK_TOKENS]
    starts = [0]
    hashes = [NO_HASH]
    for start, stop in _find_document_spans(tokens, encoder):
        has_end_token = tokens[stop - 1] == encoder.tokenizer.eos_id
        content = tokens[start : stop - 1] if has_end_token else tokens[start:stop]
        if starts[-1] < start:
            starts.append(start)
            hashes.append(NO_HASH)
        hashes[-1] = create_block_hasher(content.data).intdigest()
        if stop < len(tokens):
            starts.append(stop)
            hashes.append(NO_HASH)
    return DocumentIndex(np.array([*starts, len(tokens)], np.int64), np.array(hashes, np.uint64))


def _find_document_spans(tokens: np.ndarray, encoder: DocumentEncoder) -> list[tuple[int, int]]:
    """Returns the span of each document that is long enough to compare, with its EOS token."""
    eos_id = encoder.tokenizer.eos_id
    spans: list[tuple[int, int]] = []
    previous_bound = 0
    for start in range(0, len(tokens), CHUNK_TOKENS):
        chunk = tokens[start : start + CHUNK_TOKENS]
        is_bound = np.zeros(len(chunk) + 1, bool)
        if eos_id is not None:
            is_bound[1:] = chunk == eos_id
        if encoder.prefix_ids and encoder.prefix_ids[0] != eos_id:
            is_bound[:-1] |= chunk == encoder.prefix_ids[0]
        if start + len(chunk) == len(tokens):
            is_bound[-1] = True
        bounds = np.r_[previous_bound, start + np.flatnonzero(is_bound)]
        indices = np.flatnonzero(np.diff(bounds) > MIN_DOCUMENT_TOKENS)
        spans += zip(bounds[indices].tolist(), bounds[indices + 1].tolist(), strict=True)
        previous_bound = int(bounds[-1])
    return spans
