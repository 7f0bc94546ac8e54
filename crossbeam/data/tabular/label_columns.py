"""Interprets a label column as classes, as lists of classes, or as quantities for regression."""

import ast
import collections
import contextlib
import functools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from crossbeam.errors import InputError, suggest_name

MAX_CLASSES = 10_000
# Integer labels with at most this many distinct values are always classes.
SMALL_CLASS_COUNT = 20
MAX_SUGGESTED_CLASSES = 50
CURRENCY_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
# How pandas, databases and spreadsheets (#N/A, #DIV/0!) write a missing value, in lowercase.
NULL_SPELLINGS = re.compile(r"nan|#?n/?a|<na>|null|\\n|#\S+[!?]")
POSITIVE_CLASS_NAMES = ("1", "true", "yes", "positive")

# The location of each label, for error messages, and its cell, which may have any type.
LabelCells = Sequence[tuple[str, Any]]


class _ClassKey(NamedTuple):
    """The identity of a class. Numbers sort before words, and by value."""

    is_word: bool
    value: float | str


class _QuantityCandidates(NamedTuple):
    """The value of a label under each decimal separator, or None where it does not parse."""

    with_point: float | None
    with_comma: float | None

    @property
    def is_numeric(self) -> bool:
        return self.with_point is not None or self.with_comma is not None


def parse_number(text: str) -> float | None:
    """Returns the finite number that `text` spells, or None.

    A comma is a decimal separator, unless it could also be a thousands separator.

    >>> parse_number("0,5"), parse_number("1,234"), parse_number("$3")
    (0.5, None, None)
    """
    if not re.fullmatch(r"[+-]?(?![1-9]\d{0,2},\d{3}$)(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def are_quantities(cells: LabelCells) -> bool:
    """Returns whether most labels are fractions, formatted amounts or many distinct integers.

    Raises:
        InputError: The labels are integers that could be either amounts or class codes.
    """
    pairs = zip(cells, _parse_candidates(cells), strict=True)
    numeric_cells = [cell for cell, candidates in pairs if candidates.is_numeric]
    if 2 * len(numeric_cells) <= len(cells):
        return False
    values = set()
    for location, cell in numeric_cells:
        number = parse_number(_get_label_text(location, cell))
        if number is None or not number.is_integer():
            return True
        values.add(number)
    if len(values) <= SMALL_CLASS_COUNT:
        return False
    if 2 * len(values) > len(cells):
        return True
    is_consecutive_numbering = min(values) in (0, 1) and max(values) < 1.25 * len(values)
    if is_consecutive_numbering:
        return False
    raise InputError(
        f"the labels are {len(values):,} integers from {min(values):g} to {max(values):g}, which "
        "may be amounts or class codes; set data.task=regression or data.task=classes"
    )


def parse_quantities(cells: LabelCells) -> list[float]:
    """Returns each label as a number, with one decimal separator for the entire column.

    The separator is a point, unless some label parses only with a comma.

    Raises:
        InputError: A label is not a number, or the separator is inconsistent or ambiguous.
    """
    candidates = _parse_candidates(cells)
    for (location, cell), candidate in zip(cells, candidates, strict=True):
        if not candidate.is_numeric:
            raise InputError(f"{location}: the label {cell!r} can't be parsed as a number")
    point_values = [candidate.with_point for candidate in candidates]
    comma_values = [candidate.with_comma for candidate in candidates]
    if None in point_values and None in comma_values:
        comma_location, comma_cell = cells[point_values.index(None)]
        point_location, point_cell = cells[comma_values.index(None)]
        raise InputError(
            f"{comma_location} has the label {comma_cell!r} and {point_location} has "
            f"{point_cell!r}; use one decimal mark"
        )
    if None not in point_values and None not in comma_values:
        for (location, cell), (with_point, with_comma) in zip(cells, candidates, strict=True):
            if with_point != with_comma and "," in str(cell):
                raise InputError(
                    f"{location}: the label {cell!r} could be {with_point:g} or {with_comma:g}; "
                    "write it with no comma"
                )
    values = comma_values if None in point_values else point_values
    return [value for value in values if value is not None]


def parse_label_lists(cells: LabelCells) -> list[list[Any]] | None:
    """Returns the list of labels of each row, or None if no cell is a list or a list's text.

    >>> parse_label_lists([("row 1", "['a', 'b']"), ("row 2", "c")])
    [['a', 'b'], ['c']]
    """
    parsed_lists = [_parse_list(cell) for _, cell in cells]
    if all(labels is None for labels in parsed_lists):
        return None
    pairs = zip(parsed_lists, cells, strict=True)
    return [[cell] if labels is None else labels for labels, (_, cell) in pairs]


def starts_with_header(cells: LabelCells) -> bool:
    """Returns whether the first label looks like a column name: a word that no other row has."""
    (first_candidates,) = _parse_candidates(cells[:1])
    if first_candidates.is_numeric:
        return False
    return _compute_class_key(_get_label_text(*cells[0])) not in _collect_class_keys(cells[1:])


def find_class_names(cells: LabelCells, verbatim: bool = False) -> list[str]:
    """Returns the sorted names of the distinct classes among the labels.

    Args:
        cells: The label column.
        verbatim: Whether each distinct spelling is a class, as for directory names. Otherwise
            "Yes" and "yes" are one class, named by the more frequent spelling, and "1.0" is "1".

    Raises:
        InputError: There are fewer than 2 classes, or more than `MAX_CLASSES`.
    """
    spelling_counts = collections.Counter(_get_label_text(*cell) for cell in cells)
    names: dict[tuple[_ClassKey, str], str] = {}
    for text, _ in spelling_counts.most_common():
        key = _compute_class_key(text)
        if verbatim:
            names[key, text] = text
        elif isinstance(key.value, float) and key.value.is_integer():
            names.setdefault((key, ""), str(int(key.value)))
        else:
            names.setdefault((key, ""), text)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"the labels have {len(names):,} distinct values, but classification needs "
            f"2 to {MAX_CLASSES:,}"
        )
    return [names[key] for key in sorted(names)]


def validate_no_outliers(cells: LabelCells) -> None:
    """Raises InputError for a null marker, or for a word among mostly numeric labels.

    Such a label is more likely an error in the data than a class.
    """
    texts = [(location, _get_label_text(location, cell)) for location, cell in cells]
    non_numeric = [(location, text) for location, text in texts if parse_number(text) is None]
    is_mostly_numeric = 2 * len(non_numeric) < len(cells)
    for location, text in non_numeric:
        if is_mostly_numeric or NULL_SPELLINGS.fullmatch(text.casefold()):
            raise InputError(
                f"{location}: the label {text!r} is unlike the other labels; if it is a class, "
                "set data.task=classes"
            )


def contains_all_labels(class_names: Sequence[str], cells: LabelCells) -> bool:
    """Returns whether every label in `cells` is a spelling of one of `class_names`."""
    return _collect_class_keys(cells) <= set(map(_compute_class_key, class_names))


def get_class_indices(class_names: Sequence[str], cells: LabelCells) -> list[int]:
    """Returns the index in `class_names` of each label. An exact spelling takes precedence.

    Raises:
        InputError: A label is empty, or is none of the classes.
    """
    index_by_key = {_compute_class_key(name): index for index, name in enumerate(class_names)}
    index_by_name = {name: index for index, name in enumerate(class_names)}
    indices = []
    for location, cell in cells:
        text = _get_label_text(location, cell)
        key = _compute_class_key(text)
        if key not in index_by_key:
            raise InputError(
                f"{location}: the label {text!r} is not a class of the training data; "
                f"{suggest_name(text, class_names[:MAX_SUGGESTED_CLASSES])}"
            )
        indices.append(index_by_name.get(text, index_by_key[key]))
    return indices


def find_positive_class(class_names: Sequence[str]) -> str | None:
    """Returns the one of two classes that is in `POSITIVE_CLASS_NAMES`, or None.

    The classes 1 and 2 are a numbering, so neither of those is positive.
    """
    keys = [_compute_class_key(name) for name in class_names]
    if len(keys) != 2 or set(keys) == {_compute_class_key("1"), _compute_class_key("2")}:
        return None
    positive_keys = set(map(_compute_class_key, POSITIVE_CLASS_NAMES))
    matches = [name for name, key in zip(class_names, keys, strict=True) if key in positive_keys]
    return matches[0] if len(matches) == 1 else None


def are_same_classes(inherited_names: Sequence[str], class_names: Sequence[str]) -> bool:
    """Returns whether a pretrained head's classes are `class_names`, in any order and spelling."""
    if len(inherited_names) != len(class_names):
        return False
    inherited_keys = set(map(_compute_inherited_key, inherited_names))
    return inherited_keys == set(map(_compute_class_key, class_names))


def apply_inherited_order(inherited_names: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Returns `class_names`, in the order of a pretrained head if that has the same classes."""
    if not are_same_classes(inherited_names, class_names):
        return list(class_names)
    index_by_key = {_compute_inherited_key(name): i for i, name in enumerate(inherited_names)}
    return sorted(class_names, key=lambda name: index_by_key[_compute_class_key(name)])


def _get_label_text(location: str, cell: object) -> str:
    """Returns `cell` as text with normalized whitespace. Raises InputError if it is empty."""
    is_null = cell is None or cell != cell  # Only NaN differs from itself.
    text = "" if is_null else " ".join(str(cell).split())
    if not text:
        raise InputError(f"{location} has an empty label")
    return text


@functools.lru_cache(maxsize=2**14)
def _compute_class_key(text: str) -> _ClassKey:
    """Returns a key that is equal for spellings of one class, such as 1 and 1.0, or Yes and yes."""
    number = parse_number(text)
    if number is None:
        return _ClassKey(is_word=True, value=text.casefold())
    return _ClassKey(is_word=False, value=number)


def _compute_inherited_key(name: str) -> _ClassKey:
    """Returns the key of a pretrained head's class; transformers names class 0 LABEL_0."""
    return _compute_class_key(re.sub(r"^LABEL_(?=\d+$)", "", name))


def _collect_class_keys(cells: LabelCells) -> set[_ClassKey]:
    return {_compute_class_key(_get_label_text(location, cell)) for location, cell in cells}


def _parse_list(cell: object) -> list[Any] | None:
    """Returns the items of a list, a tuple or a Python list literal, or None for another cell."""
    if isinstance(cell, str) and re.fullmatch(r"\s*\[.{0,10000}\]\s*", cell):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, list | tuple) else None


def _parse_candidates(cells: LabelCells) -> list[_QuantityCandidates]:
    """Parses each label with a decimal point, and with a decimal comma."""

    @functools.cache
    def parse_text(text: str) -> _QuantityCandidates:
        return _QuantityCandidates(_parse_quantity(text, "."), _parse_quantity(text, ","))

    return [parse_text(_get_label_text(location, cell)) for location, cell in cells]


def _parse_quantity(text: str, decimal_separator: str) -> float | None:
    """Returns the value of a formatted amount, or None.

    `text` may have a currency, a percent sign, thousands separators, and the parentheses that
    denote a negative amount in accounting.

    >>> _parse_quantity("($1,200.50)", "."), _parse_quantity("12,5 %", ",")
    (-1200.5, 0.125)
    """
    sign = 1
    if re.fullmatch(r"\(.*\)", text):
        sign = -1
        text = text[1:-1]
    text = _remove_currency(text.replace("\N{MINUS SIGN}", "-"))
    scale = 1.0
    if text.endswith("%"):
        scale = 0.01
        text = text[:-1].strip()
    other_separator = "," if decimal_separator == "." else "."
    group_separator = f"[{other_separator} '\N{RIGHT SINGLE QUOTATION MARK}]"
    # Groups of two digits occur in the Indian numbering system.
    integer_part = rf"(\d*|[1-9]\d{{0,2}}({group_separator}\d{{2,3}})*{group_separator}\d{{3}})"
    fraction_part = rf"({re.escape(decimal_separator)}\d*)?"
    if not re.fullmatch(rf"[+-]?(?=\D?\d){integer_part}{fraction_part}([eE][+-]?\d+)?", text):
        return None
    number = sign * scale * float(re.sub(group_separator, "", text).replace(",", "."))
    return number if math.isfinite(number) else None


def _remove_currency(text: str) -> str:
    """Removes currency symbols, which have the Unicode category Sc, and `CURRENCY_CODES`."""
    text = "".join(character for character in text if unicodedata.category(character) != "Sc")
    return re.sub(rf"^({CURRENCY_CODES}) ?| ?({CURRENCY_CODES})$", "", text.strip())
