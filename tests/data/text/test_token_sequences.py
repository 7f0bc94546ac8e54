"""Lazy token views, compared with lists. Each token equals its position in the stream."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crossbeam.data.text.token_sequences import TokenSequence, TokenWindows

# Arrays of ascending, disjoint spans, with a start and a stop in each row.
SPANS = (
    st.lists(st.integers(0, 40), max_size=8, unique=True)
    .map(sorted)
    .map(lambda bounds: np.array(bounds[: len(bounds) // 2 * 2], int).reshape(-1, 2))
)
INDICES = st.integers(0, 30)


def list_positions(spans):
    return [position for start, stop in spans for position in range(start, stop)]


def subtract_spans(spans, removed_spans):
    """Returns the positions that are only in `spans`, as a `TokenSequence` and as a list."""
    sequence = TokenSequence(np.arange, *spans.T).remove_spans(*removed_spans.T)
    removed = list_positions(removed_spans)
    return sequence, [position for position in list_positions(spans) if position not in removed]


@given(SPANS, SPANS, INDICES, INDICES)
def test_sequence_has_length_and_slices_of_equivalent_list(spans, removed_spans, start, stop):
    sequence, expected = subtract_spans(spans, removed_spans)
    assert len(sequence) == len(expected)
    assert sequence[start:stop].tolist() == expected[start:stop]


@given(SPANS, SPANS, INDICES, INDICES)
def test_select_range_matches_list_slice(spans, removed_spans, first_index, second_index):
    sequence, expected = subtract_spans(spans, removed_spans)
    start, stop = sorted([first_index, second_index])
    assert sequence.select_range(start, stop)[:].tolist() == expected[start:stop]


@given(st.integers(2, 100), st.integers(1, 20))
def test_every_token_but_first_is_target_exactly_once(token_count, seq_len):
    windows = TokenWindows(TokenSequence(np.arange, [0], [token_count]), seq_len, {}, None)
    targets = np.concatenate([window[1:] for window in windows])
    assert targets[targets >= 0].tolist() == list(range(1, token_count))
