"""Rejects per-token tags and multi-hot vectors, which a classifier would misread as class sets."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from crossbeam.data.tabular import label_columns
from crossbeam.data.tabular.table_reader import Row
from crossbeam.errors import InputError

MAX_EXAMINED_ROWS = 1000
SPAN_TAG = re.compile(r"[BIESLU]-\w+")  # As in the BIO scheme's B-PER.


class _TaggedText(NamedTuple):
    """A row, interpreted as a sequence of tokens and a sequence of tags."""

    location: str
    token_count: int
    tags: list[str]
    has_token_list: bool  # Whether the text cell is a list, and not a string.
    has_tag_list: bool  # The same, for the label cell.

    @property
    def has_repeated_tags(self) -> bool:
        return len(set(self.tags)) < len(self.tags)


def validate_not_positional(rows: Sequence[Row], label_column: str) -> None:
    """Raises InputError if each label is a sequence whose positions matter, and not a set.

    That is the case for a tag on each token, as in named-entity recognition, and for multi-hot
    vectors.

    Args:
        rows: Rows whose first cell is the text, and whose last cell is the label.
        label_column: The value of `data.label`, for the error message.
    """
    parsed_rows = map(_parse_row, rows[:MAX_EXAMINED_ROWS])
    examined_rows = [row for row in parsed_rows if len(row.tags) > 1 or row.token_count > 1]
    if not examined_rows:
        return
    example = next((row for row in examined_rows if len(row.tags) > 1), examined_rows[0])
    if _is_multi_hot(examined_rows):
        raise InputError(
            f"{example.location}: data.label={label_column} holds a vector of {len(example.tags)} "
            "zeros and ones; replace it with each row's class, or the list of its classes"
        )
    if _is_tagged_by_token(examined_rows):
        raise InputError(
            f"{example.location}: data.label={label_column} holds a tag for each token, as in NER, "
            "but bert_classify labels entire texts; give each text one class, or a list of "
            "distinct classes"
        )


def _parse_row(row: Row) -> _TaggedText:
    """Splits the row's first cell into tokens, and its label into tags."""
    location, (text, *_, label) = row
    token_lists = label_columns.parse_label_lists([(location, text)])
    tag_lists = label_columns.parse_label_lists([(location, label)])
    tokens = token_lists[0] if token_lists else str(text).split()
    tags = tag_lists[0] if tag_lists else re.findall(r"[^\s,]+", str(label))
    return _TaggedText(
        location=location,
        token_count=len(tokens),
        tags=list(map(str, tags)),
        has_token_list=token_lists is not None,
        has_tag_list=tag_lists is not None,
    )


def _is_multi_hot(rows: Sequence[_TaggedText]) -> bool:
    """Returns whether all labels are equally long lists of 0 and 1, not aligned with tokens."""
    lengths = {len(row.tags) for row in rows}
    if len(lengths) > 1 or min(lengths) < 2 or not all(row.has_tag_list for row in rows):
        return False
    if all(len(row.tags) == row.token_count for row in rows):
        return False
    return {label_columns.parse_number(tag) for row in rows for tag in row.tags} <= {0, 1}


def _is_tagged_by_token(rows: Sequence[_TaggedText]) -> bool:
    """Returns whether the labels appear to hold a tag for each token, as in NER data."""
    aligned_rows = [row for row in rows if len(row.tags) == row.token_count]
    if len(aligned_rows) >= 0.9 * len(rows):
        # A list of keywords can also be as long as its text, but has no repetitions.
        return any(
            row.has_token_list or row.has_repeated_tags or any(map(SPAN_TAG.fullmatch, row.tags))
            for row in aligned_rows
        )
    # The tags may follow a tokenization other than splitting at whitespace.
    rows_with_repetitions = [row for row in rows if row.has_tag_list and row.has_repeated_tags]
    return len(rows_with_repetitions) > 0.5 * len(rows)
