"""Reads columns, by name or by number, from a table in any format.

A malformed row is an error: no row is ever dropped silently.
"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from crossbeam.data import formats, limits
from crossbeam.data.tabular import csv_reader, record_reader, spreadsheet_reader, table_header
from crossbeam.data.tabular.json_reader import Records
from crossbeam.data.tabular.table_header import Line, ParsedTable
from crossbeam.errors import InputError
from crossbeam.storage import paths

log = logging.getLogger(__name__)

# A spreadsheet's cells are in memory twice: in the native reader, and as Python objects.
CELL_OVERHEAD_FACTOR = 2

# A row's location, such as "a.csv line 3", and its cells. A cell of a JSON, Parquet or Arrow file
# may have any type; other cells are strings.
Row = tuple[str, list[Any]]


def read_rows(
    path: paths.PathLike,
    columns: Sequence[str],
    header: bool = False,
    include_empty_rows: bool = False,
) -> Iterator[Row]:
    """Yields the location of each row, and its cells in `columns`.

    Args:
        path: A file in one of `formats.TABLE_FORMATS`.
        columns: Names, or numbers from 0.
        header: Whether a CSV file or a spreadsheet has a header even if no column is given by name.
        include_empty_rows: Whether to yield an empty row between two others, with no cells.

    Raises:
        InputError: The file is malformed, or lacks a column.
    """
    if formats.get_format(path) in record_reader.RECORD_FORMATS:
        yield from _select_columns(record_reader.read_records(path, columns), columns)
        return
    for location_prefix, table in _open_tables(path, columns, header):
        pending_empty_rows: list[Row] = []  # Yielded only if a non-empty row follows.
        has_nonempty_row = False
        for number, cells in table.lines:
            if cells:
                yield from pending_empty_rows
                pending_empty_rows.clear()
                has_nonempty_row = True
                yield f"{location_prefix} {number}", [cells[i] for i in table.column_indices]
            elif include_empty_rows and has_nonempty_row:
                pending_empty_rows.append((f"{location_prefix} {number}", []))


def read_named_rows(path: paths.PathLike, columns: Sequence[str]) -> Records:
    """Yields the location of each row, and all of its cells by column name.

    Every row must have `columns`. Their cells are also stored under the spelling in `columns`,
    which may differ from the file's.
    """
    for location, record in read_records(path, columns, header=True):
        ((_, cells),) = _select_columns(iter([(location, record)]), columns)
        yield location, record | dict(zip(columns, cells, strict=True))


def read_records(
    path: paths.PathLike, columns: Sequence[str], header: bool, max_rows: int | None = None
) -> Records:
    """Returns an iterator over the location and all cells of each of the first `max_rows` rows.

    Cells are keyed by column name or, without a header, by number. `columns` and `header` serve
    only to locate the header, as in `read_rows`.
    """
    records: Records
    if formats.get_format(path) in record_reader.RECORD_FORMATS:
        records = record_reader.read_records(path)
    else:
        records = _convert_to_records(_open_tables(path, columns, header, max_rows))
    return itertools.islice(records, max_rows)


def read_header_and_rows(path: paths.PathLike) -> list[list[Any]]:
    """Returns the header, followed by every row. A row in the file may omit its last cell."""
    if formats.get_format(path) not in record_reader.RECORD_FORMATS:
        return [cells for _, cells in read_rows(path, columns=[])]
    records = [record for _, record in record_reader.read_records(path)]
    all_names = dict.fromkeys(name for record in records for name in record)
    # pandas stores a DataFrame's index as a column named __index_level_0__.
    column_names = [name for name in all_names if "__index_level_" not in name]
    rows = [[record.get(name) for name in column_names] for record in records]
    return [column_names, *rows]


def read_nonempty_lines(path: paths.PathLike) -> Iterator[Line]:
    """Returns an iterator over the rows of a CSV file or spreadsheet, without finding a header."""
    lines: Iterator[Line]
    if formats.get_format(path) == "spreadsheet":
        lines = itertools.chain.from_iterable(_read_nonempty_sheets(path).values())
    else:
        lines = csv_reader.read_lines(path)
    return ((number, cells) for number, cells in lines if cells)


def _convert_to_records(tables: Sequence[tuple[str, ParsedTable]]) -> Records:
    for location_prefix, table in tables:
        for number, cells in table.lines:
            if cells:
                record = dict(zip(table.column_names, cells, strict=False))
                yield f"{location_prefix} {number}", record


def _select_columns(records: Records, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the cells of each record in `columns`, which are resolved again if its keys change."""
    column_names: list[str] | None = None
    selected_names: list[str] = []
    for location, record in records:
        if column_names != list(record):
            column_names = list(record)
            indices = [table_header.find_column(name, column_names, location) for name in columns]
            selected_names = [column_names[index] for index in indices]
        cells = [record[name] for name in selected_names]
        try:
            for cell in cells:
                if isinstance(cell, str):
                    cell.encode()  # A JSON escape can produce an unpaired surrogate.
        except UnicodeError:
            raise InputError(f"{location} is not UTF-8 text") from None
        yield location, cells


def _open_tables(
    path: paths.PathLike, columns: Sequence[str], header: bool, max_rows: int | None = None
) -> list[tuple[str, ParsedTable]]:
    """Returns a CSV file's table, or a spreadsheet's, each with the prefix of its row locations."""
    if formats.get_format(path) == "spreadsheet":
        return _open_spreadsheet_tables(path, columns, header)
    return [(f"{path} line", csv_reader.open_table(path, columns, header, max_rows))]


def _open_spreadsheet_tables(
    path: paths.PathLike, columns: Sequence[str], header: bool
) -> list[tuple[str, ParsedTable]]:
    """Returns the table of each sheet that has `columns`, and logs the other sheets."""
    sheets = _read_nonempty_sheets(path)
    selects_by_name = not all(map(str.isdecimal, columns)) if columns else header
    if len(sheets) > 1 and not selects_by_name:
        raise InputError(
            f"{path} has the sheets {', '.join(sheets)}; keep one, or select the columns by name"
        )
    tables = []
    error_messages = []
    for sheet_name, lines in sheets.items():
        source_name = f"{path} sheet {sheet_name}"
        try:
            table = table_header.parse_table(iter(lines), columns, header, source_name)
        except table_header.MissingColumnError as error:
            error_messages.append(str(error))
        else:
            tables.append((f"{source_name} row", table))
    if not tables:
        raise InputError(error_messages[0] if error_messages else f"{path} holds no rows")
    for message in error_messages:
        log.warning("%s; that sheet is skipped.", message.partition(";")[0])
    return tables


def _read_nonempty_sheets(path: paths.PathLike) -> dict[str, list[Line]]:
    """Returns the rows of each sheet that has any content, by sheet name."""
    with formats.open_decompressed(path, seekable=True) as stream:
        content = stream.read()
    max_bytes = CELL_OVERHEAD_FACTOR * limits.get_expansion_limit(len(content))
    try:
        sheets = spreadsheet_reader.read_sheets(content, max_bytes)
    except ValueError as error:
        raise InputError(f"{path} is not a readable spreadsheet: {error}") from None
    except MemoryError:
        raise InputError(
            f"{path} has {len(content):,} bytes and expands to more than the limit of "
            f"{max_bytes:,} in memory; delete any stray cell far from the table, or save it as CSV"
        ) from None
    nonempty_sheets = {}
    for sheet_name, rows in sheets.items():
        lines = [table_header.create_line(number, row) for number, row in enumerate(rows, 1)]
        if any(cells for _, cells in lines):
            nonempty_sheets[sheet_name] = lines
    return nonempty_sheets
