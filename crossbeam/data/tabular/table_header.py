"""Locates the header and the requested columns in the rows of a CSV file or a spreadsheet."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from crossbeam.errors import InputError, suggest_name

# Titles and notes may precede the header, so this many non-empty rows are searched for it.
MAX_HEADER_SEARCH_ROWS = 30

# A row's 1-based line number, and its cells. An empty row has no cells.
type Line = tuple[int, list[str]]


class MissingColumnError(InputError):
    """A table lacks a requested column."""


class ParsedTable(NamedTuple):
    """A table whose header has been located, and whose rows have not been consumed."""

    column_indices: list[int]  # Of the requested columns.
    lines: Iterator[Line]  # The rows below the header, each validated as it is read.
    column_names: list[str]  # Of all columns. Without a header, "0", "1" and so on.


def create_line(number: int, cells: list[str]) -> Line:
    """Returns the line with these cells, or with none if they are all blank."""
    if any(cell.strip() for cell in cells):
        return number, cells
    return number, []


def normalize_name(name: str) -> str:
    """Returns a column name in a form that ignores letter case and extra whitespace."""
    return " ".join(name.split()).casefold()


def get_normalized_names(columns: Iterable[str]) -> set[str]:
    """Returns the normalized form of those `columns` that are names and not numbers."""
    return {normalize_name(column) for column in columns if not column.isdecimal()}


def find_column(column: str, column_names: Sequence[str], location: str) -> int:
    """Returns the index of `column` in `column_names`.

    An exact match takes precedence, then a match of normalized names, then a 0-based number.

    Args:
        column: A name or a number.
        column_names: The table's header.
        location: The file and line of the header, for error messages.

    Raises:
        MissingColumnError: No column matches.
        InputError: Several columns match.
    """
    matches = [index for index, name in enumerate(column_names) if name == column]
    if not matches:
        normalized = normalize_name(column)
        matches = [i for i, name in enumerate(column_names) if normalize_name(name) == normalized]
    if len(matches) > 1:
        raise InputError(
            f"{location} has {len(matches)} columns named {column!r}; "
            "select one by its number, counted from 0"
        )
    if matches:
        return matches[0]
    if not column.isdecimal():
        hint = suggest_name(column, column_names)
    elif int(column) < len(column_names):
        return int(column)
    else:
        hint = f"there are {len(column_names)}, counted from 0"
    raise MissingColumnError(f"{location} has no column {column!r}; {hint}")


def parse_table(
    lines: Iterator[Line], columns: Sequence[str], header: bool, source_name: str
) -> ParsedTable:
    """Locates the header among the first of `lines`, and resolves `columns` against it.

    Args:
        lines: All rows of a file or a sheet.
        columns: Names, or numbers from 0. If empty, all columns are selected, and the header is
            returned as the first row unless `header` is True.
        header: Whether the table has a header even if no column is given by name.
        source_name: The file or sheet, for error messages.

    Raises:
        InputError: The table is empty or lacks a column. Iterating over the result's `lines`
            raises it for a row with too few or too many cells, or a repetition of the header.
    """
    requested_names = get_normalized_names(columns)
    first_lines = _read_first_lines(lines)
    if not any(cells for _, cells in first_lines):
        raise InputError(f"{source_name} holds no rows")
    header_index = _find_header_index(first_lines, requested_names, selects_all=not columns)
    header_number, header_cells = first_lines[header_index]
    column_count = len(header_cells)

    has_header = header or bool(requested_names)
    headings = header_cells if has_header else [""] * column_count
    header_location = f"{source_name} line {header_number}"
    column_indices = [find_column(column, headings, header_location) for column in columns]

    body_start = header_index + 1 if has_header else header_index
    body: Iterable[Line] = itertools.chain(first_lines[body_start:], lines)
    if columns or header:
        named_indices = [index for index, cell in enumerate(header_cells) if cell.strip()]
        required_count = max([*named_indices, *column_indices], default=0) + 1
    else:
        body = list(body)
        required_count = _count_used_columns(body, column_count)
        body = _pad_last_cell(body, required_count)

    # If columns are given only by number, a row may legitimately equal the header.
    rejects_header = bool(requested_names) or (header and not columns)
    forbidden_cells = header_cells if rejects_header else None
    return ParsedTable(
        column_indices=column_indices or list(range(required_count)),
        lines=_validate_lines(body, required_count, column_count, forbidden_cells, source_name),
        column_names=header_cells if has_header else list(map(str, range(column_count))),
    )


def _read_first_lines(lines: Iterator[Line]) -> list[Line]:
    """Consumes and returns `lines`, up to and including `MAX_HEADER_SEARCH_ROWS` non-empty ones."""
    first_lines = []
    nonempty_count = 0
    for number, cells in lines:
        first_lines.append((number, cells))
        if cells:
            nonempty_count += 1
        if nonempty_count == MAX_HEADER_SEARCH_ROWS:
            break
    return first_lines


def _find_header_index(
    lines: Sequence[Line], requested_names: Collection[str], selects_all: bool
) -> int:
    """Returns the index in `lines` of the header or, without one, of the first row of data."""
    candidates = [index for index, (_, cells) in enumerate(lines) if cells]

    def count_nonempty_cells(index: int) -> int:
        return len([cell for cell in lines[index][1] if cell])

    def score_header(index: int) -> tuple[int, int]:
        matching_names = set(map(normalize_name, lines[index][1])).intersection(requested_names)
        return len(matching_names), count_nonempty_cells(index)

    if requested_names:
        return max(candidates, key=score_header)
    if selects_all:  # Skip any title, which has only one cell.
        return next((i for i in candidates if count_nonempty_cells(i) > 1), candidates[0])
    return candidates[0]


def _count_used_columns(lines: Iterable[Line], column_count: int) -> int:
    """Returns `column_count` minus the trailing columns that are empty in every line, or 1."""
    used_count = 1
    for _, cells in lines:
        for index, cell in enumerate(cells[:column_count]):
            if cell:
                used_count = max(used_count, index + 1)
    return used_count


def _pad_last_cell(lines: Iterable[Line], cell_count: int) -> Iterator[Line]:
    """Yields `lines`, with an empty cell appended to those that lack only their last one."""
    for number, cells in lines:
        if cells and len(cells) == cell_count - 1:
            yield number, [*cells, ""]
        else:
            yield number, cells


def _validate_lines(
    lines: Iterable[Line],
    required_count: int,
    column_count: int,
    header_cells: list[str] | None,
    source_name: str,
) -> Iterator[Line]:
    """Yields `lines`, and raises InputError at the first malformed one.

    A non-empty line needs at least `required_count` cells, has no content beyond `column_count`
    cells, and differs from `header_cells`.
    """
    for number, cells in lines:
        if cells and (len(cells) < required_count or any(cells[column_count:])):
            raise InputError(
                f"{source_name} line {number} has {len(cells)} cells, "
                f"where {column_count} are expected"
            )
        if cells == header_cells:
            raise InputError(f"{source_name} line {number} repeats the header; remove that line")
        yield number, cells
