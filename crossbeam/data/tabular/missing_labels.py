"""Detects the numbers that mark a missing label, such as the -1 of Hugging Face's `ClassLabel`."""

import functools
import logging
from collections.abc import Sequence

from crossbeam.data.tabular import label_columns
from crossbeam.data.tabular.label_columns import LabelCells
from crossbeam.errors import InputError

log = logging.getLogger(__name__)

MARKERS = frozenset({-1.0, -9.0, -99.0, -100.0, -999.0, -9999.0})


def find_markers(cells: LabelCells, is_class_label: bool = False) -> frozenset[float]:
    """Returns the numbers among the training labels that mark a missing label.

    A negative number is a class if it belongs to a signed scale, such as -1/1, -1/0/1 or -2 to 2.

    Args:
        cells: The label column.
        is_class_label: Whether the file declares that -1 is not a class.
    """
    values = {number for _, cell in cells for number in _parse_numbers(str(cell))}
    negatives = {number for number in values if number is not None and number < 0}
    if not negatives <= MARKERS:
        return frozenset()
    markers = {number for number in negatives - {-1} if not values <= {number, 0, -number}}
    is_signed_scale = values - markers <= {-1, 0, 1}
    if -1 in negatives and (is_class_label or not is_signed_scale):
        markers.add(-1)
    return frozenset(markers)


def warn_if_ambiguous(class_names: Sequence[str]) -> None:
    """Logs a warning if the class -1 could also mark the missing labels of a binary task."""
    if set(map(label_columns.parse_number, class_names)) == {-1, 0, 1}:
        log.warning(
            "The labels -1, 0 and 1 are read as three classes. If -1 marks a missing label, "
            "write it as -100; if it is a class, data.task=classes removes this warning."
        )


def remove_markers(cells: LabelCells, markers: frozenset[float]) -> LabelCells:
    """Returns the cells that contain a label other than `markers`."""
    if not markers:
        return cells
    return [(location, cell) for location, cell in cells if not _has_only_markers(cell, markers)]


def find_labelled_indices(cells: LabelCells, class_names: Sequence[str]) -> list[int]:
    """Returns the indices of the cells that contain a label, and logs how many do not.

    Raises:
        InputError: There are many cells, and none contains a label.
    """
    markers = MARKERS - {label_columns.parse_number(name) for name in class_names}
    is_missing = [_has_only_markers(cell, markers) for _, cell in cells]
    if any(is_missing):
        location, marker = cells[is_missing.index(True)]
        if all(is_missing) and len(cells) > label_columns.SMALL_CLASS_COUNT:
            raise InputError(
                f"{location} and all {len(cells) - 1:,} other rows have a missing label, such as "
                f"{marker}; use data with labels"
            )
        log.warning(
            "%d of %d examples have a missing label, such as %s at %s, so are skipped. "
            "If it is a class of the training data, set data.task=classes.",
            is_missing.count(True),
            len(cells),
            marker,
            location,
        )
    return [index for index in range(len(cells)) if not is_missing[index]]


def validate_no_marked_quantities(cells: LabelCells, markers: frozenset[float]) -> None:
    """Raises InputError if a column of many distinct quantities contains one of `markers`."""
    if len({str(cell) for _, cell in cells}) <= label_columns.SMALL_CLASS_COUNT:
        return
    for location, cell in cells:
        if _has_only_markers(cell, markers):
            raise InputError(
                f"{location}: the label {cell!r} may mark a missing value, since no other is "
                "negative; remove such rows, or set data.task=regression if it is a measurement"
            )


@functools.lru_cache(maxsize=2**14)
def _parse_numbers(text: str) -> tuple[float | None, ...]:
    """Returns each label in a cell's text as a number, or as None if it is not numeric."""
    label_lists = label_columns.parse_label_lists([("", text)])
    labels = [text] if label_lists is None else label_lists[0]
    return tuple(label_columns.parse_number(str(label).strip()) for label in labels)


def _has_only_markers(cell: object, markers: frozenset[float]) -> bool:
    numbers = _parse_numbers(str(cell))
    return len(numbers) > 0 and markers.issuperset(numbers)
