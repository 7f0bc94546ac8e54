"""Detects the tokens that training text and evaluation text share, as documents or as passages.

Text is *templated* if many of its anchors repeat, as in logs or form letters. Such texts share
short passages without being copies, so a match must meet stricter conditions there.

An anchor is the hash of a fixed number of consecutive tokens; see `passage_matching`. A training
record holds the hashes of one source that the weights were trained on; see `training_record`.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from crossbeam.data import cache_entries, training_record
from crossbeam.data.cache_entries import Arrays
from crossbeam.data.hash_sets import compute_membership_mask
from crossbeam.data.text import passage_matching
from crossbeam.data.text.passage_matching import Anchors, Spans
from crossbeam.data.text.token_sequences import (
    NO_HASH,
    DocumentIndex,
    TokenSequence,
    TokenWindows,
    parse_digests,
)

# Part of each cache key.
CACHE_VERSION = 5
# For each training source. They are stored with the run, at 8 bytes each.
MAX_TRAINING_ANCHORS = 2**16
MAX_EVAL_ANCHORS = 2**20
# Text with a smaller fraction of non-repeating anchors is templated.
MIN_UNIQUE_FRACTION = 0.9


def build_training_record(training: TokenWindows) -> Arrays:
    """Returns the `training_record` of a source: the hashes of its documents, and its anchors."""

    def compute_anchors() -> Arrays:
        anchors = passage_matching.compute_anchors(training.raw_tokens, MAX_TRAINING_ANCHORS)
        return {"anchors": anchors.hashes, "stride": np.array([anchors.stride], np.uint64)}

    records = [
        _build_document_record(documents, training.tokens)
        for documents in training.document_indexes
    ]
    fields = {name: np.concatenate([record[name] for record in records]) for name in records[0]}
    cache_key = ["anchors", CACHE_VERSION, training.fingerprint["content"]]
    return {**fields, **cache_entries.load_or_compute(cache_key, compute_anchors)}


def find_trained_spans(
    text: TokenWindows,
    assets: Mapping[str, bytes],
    any_passage_records: Sequence[str],
    long_passage_records: Sequence[str],
) -> Spans:
    """Returns the spans of `text` that the training records in `assets` cover.

    Args:
        text: The evaluation text.
        assets: The run's assets. Documents are looked up in all of their records.
        any_passage_records: The records with which any shared passage counts, unless `text` is
            templated.
        long_passage_records: The records with which a short passage counts only if most of `text`
            is in such passages.
    """
    record_names = training_record.list_records(assets)

    def compute_spans() -> Arrays:
        starts, stops = zip(
            *_find_trained_documents(text, assets, record_names),
            _find_trained_passages(text, assets, any_passage_records, ignore_short=False),
            _find_trained_passages(text, assets, long_passage_records, ignore_short=True),
            strict=True,
        )
        return {"starts": np.concatenate(starts), "stops": np.concatenate(stops)}

    if text.checked_readers:
        # The fingerprint of large shards covers only part of their content, so cannot key a cache.
        spans = compute_spans()
    else:
        record_lists = [record_names, any_passage_records, long_passage_records]
        cache_key = ["trained", CACHE_VERSION, text.cache_key, *record_lists]
        spans = cache_entries.load_or_compute(cache_key, compute_spans)
    return spans["starts"], spans["stops"]


def remove_shared_documents(
    training: TokenWindows, eval_texts: Sequence[TokenWindows]
) -> TokenWindows:
    """Returns `training` without the documents that are in any of `eval_texts`."""
    hashes = np.concatenate(
        [documents.hashes for text in eval_texts for documents in text.document_indexes]
    )
    hashes = hashes[hashes != NO_HASH]
    remainder = training.remove_documents(hashes)
    if training.subdocuments is None:
        return remainder
    indices = np.flatnonzero(compute_membership_mask(training.subdocuments.hashes, hashes))
    bounds = training.subdocuments.bounds
    return remainder.remove_spans(bounds[indices], bounds[indices + 1])


def remove_shared_passages(
    training: TokenWindows, eval_text: TokenWindows
) -> tuple[TokenWindows, bool]:
    """Removes from `training` the long passages that it shares with `eval_text`.

    Returns:
        The remainder, which is `training` itself if nothing is removed, and whether most of
        `eval_text` is in shared passages. In that case the short passages are removed too.
    """
    if len(training.tokens) > passage_matching.MAX_SEARCHED_TOKENS:
        return training, False
    cache_key = ["excerpts", CACHE_VERSION, training.cache_key, eval_text.cache_key]
    result = cache_entries.load_or_compute(
        cache_key, lambda: _find_shared_passages(training, eval_text)
    )
    remainder = training.remove_spans(result["starts"], result["stops"])
    return remainder, bool(result["is_mostly_shared"][0])


def count_affected_documents(text: TokenWindows, remainder: TokenWindows) -> tuple[int, int]:
    """Returns how many documents of `text` lack tokens in `remainder`, and how many it has."""
    documents = text.document_indexes[-1]
    removed = text.tokens.remove_spans(remainder.tokens.starts, remainder.tokens.stops)
    is_document = documents.hashes != NO_HASH
    affected_count = (documents.compute_overlap_mask(removed) & is_document).sum()
    total_count = (documents.compute_overlap_mask(text.tokens) & is_document).sum()
    return int(affected_count), int(total_count)


def _build_document_record(documents: DocumentIndex, trained: TokenSequence) -> Arrays:
    """Returns the hashes of fully trained documents, and the trained spans of partly trained ones.

    A span is given by its document's hash, and by offsets from the start of that document.
    """
    bounds = documents.bounds
    all_tokens = TokenSequence(trained.read, [0], bounds[-1:])
    untrained = all_tokens.remove_spans(trained.starts, trained.stops)
    is_trained = documents.compute_overlap_mask(trained) & (documents.hashes != NO_HASH)
    is_partial = is_trained & documents.compute_overlap_mask(untrained)
    partial_indices = np.flatnonzero(is_partial)
    gap_starts = np.r_[0, bounds[partial_indices + 1]]
    gap_stops = np.r_[bounds[partial_indices], bounds[-1]]
    spans = trained.remove_spans(gap_starts, gap_stops)
    span_documents = bounds.searchsorted(spans.starts, "right") - 1
    return {
        "documents": documents.hashes[is_trained & ~is_partial],
        "span_hashes": documents.hashes[span_documents],
        "span_starts": (spans.starts - bounds[span_documents]).astype(np.uint64),
        "span_stops": (spans.stops - bounds[span_documents]).astype(np.uint64),
    }


def _find_trained_documents(
    text: TokenWindows, assets: Mapping[str, bytes], record_names: Sequence[str]
) -> list[Spans]:
    """Returns the spans of `text` that are recorded documents, or recorded parts of documents."""
    trained_hashes = training_record.load_field(assets, record_names, "documents")
    span_hashes = training_record.load_field(assets, record_names, "span_hashes")
    span_starts = training_record.load_field(assets, record_names, "span_starts").astype(np.int64)
    span_stops = training_record.load_field(assets, record_names, "span_stops").astype(np.int64)
    document_indexes = text.document_indexes
    if text.subdocuments is not None:
        # The record of a large source has each shard's sample digest, not its full hash.
        sample_hashes = parse_digests(text.fingerprint["files"].values())
        document_indexes.append(DocumentIndex(text.documents.bounds, sample_hashes))
    spans = []
    for documents in document_indexes:
        indices = np.flatnonzero(documents.compute_overlap_mask(text.tokens))
        hashes = documents.hashes[indices]
        starts = documents.bounds[indices]
        stops = documents.bounds[indices + 1]
        is_trained = compute_membership_mask(hashes, trained_hashes)
        spans.append((starts[is_trained], stops[is_trained]))
        for index in np.flatnonzero(compute_membership_mask(hashes, span_hashes)):
            is_in_document = span_hashes == hashes[index]
            partial_starts = np.minimum(starts[index] + span_starts[is_in_document], stops[index])
            partial_stops = np.minimum(starts[index] + span_stops[is_in_document], stops[index])
            spans.append((partial_starts, partial_stops))
    return spans


def _find_trained_passages(
    text: TokenWindows, assets: Mapping[str, bytes], record_names: Sequence[str], ignore_short: bool
) -> Spans:
    """Returns the spans of `text` that match the anchors of these training records."""
    sources = [_load_anchors(assets, name) for name in record_names]
    trained_hashes = training_record.load_field(assets, record_names, "anchors")
    if not len(trained_hashes):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    stride = max(source.stride for source in sources)
    tokens = text.raw_tokens
    eval_anchors = passage_matching.compute_anchors(tokens, MAX_EVAL_ANCHORS)
    unique_count = len(passage_matching.select_unique_anchors(eval_anchors).hashes)
    is_templated = unique_count < MIN_UNIQUE_FRACTION * len(eval_anchors.hashes)
    matches, shared_count = passage_matching.find_aligned_matches(tokens, sources, is_templated)
    if shared_count >= unique_count * eval_anchors.stride / 2:
        # Most of the text is a copy, so its boilerplate and its short passages count too.
        matches = passage_matching.find_matches(tokens, Anchors(trained_hashes, stride))
    elif ignore_short or is_templated:
        matches = matches.select_long_passages()
    return passage_matching.get_match_spans(text.tokens, matches, stride)


def _load_anchors(assets: Mapping[str, bytes], record_name: str) -> Anchors:
    stride = int(training_record.load_field(assets, [record_name], "stride").max(initial=1))
    return Anchors(training_record.load_field(assets, [record_name], "anchors"), stride)


def _find_shared_passages(training: TokenWindows, eval_text: TokenWindows) -> Arrays:
    """Returns the spans of `training` that `remove_shared_passages` removes, in cacheable form."""
    tokens = training.raw_tokens
    anchors = passage_matching.compute_anchors(eval_text.raw_tokens, MAX_EVAL_ANCHORS)
    unique_anchors = passage_matching.select_unique_anchors(anchors)
    matches = passage_matching.find_matches(tokens, unique_anchors)
    is_mostly_shared = matches.anchor_count > len(anchors.hashes) / 2
    if not is_mostly_shared:
        matches = matches.select_long_passages()
    starts, stops = passage_matching.get_match_spans(tokens, matches, anchors.stride)
    if len(unique_anchors.hashes) < MIN_UNIQUE_FRACTION * len(anchors.hashes):
        # A template divides a copied passage into short runs, which their offsets join again.
        aligned, _ = passage_matching.find_aligned_matches(tokens, [anchors], is_templated=True)
        aligned_starts, aligned_stops = passage_matching.get_match_spans(
            tokens, aligned.select_long_passages(), anchors.stride
        )
        starts = np.concatenate([starts, aligned_starts])
        stops = np.concatenate([stops, aligned_stops])
    return {"starts": starts, "stops": stops, "is_mostly_shared": np.array([is_mostly_shared])}
