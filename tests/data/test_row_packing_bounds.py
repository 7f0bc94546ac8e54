"""Properties of `pack_rows` that hold for any lengths."""

from hypothesis import given
from hypothesis import strategies as st

from crossbeam.data.row_packing import pack_rows

ROW_LENGTH = 20
LENGTH_LISTS = st.lists(st.integers(1, ROW_LENGTH))


@given(LENGTH_LISTS)
def test_each_text_is_in_exactly_one_row(lengths):
    indices = [index for row in pack_rows(lengths, ROW_LENGTH) for index in row]
    assert sorted(indices) == list(range(len(lengths)))


@given(LENGTH_LISTS)
def test_at_most_one_row_is_half_empty(lengths):
    rows = pack_rows(lengths, ROW_LENGTH)
    token_counts = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(ROW_LENGTH / 2 < token_count <= ROW_LENGTH for token_count in token_counts[1:])
