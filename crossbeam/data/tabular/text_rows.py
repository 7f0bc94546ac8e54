"""Reads rows of texts from a table, a DataFrame or a list, for training and for prediction."""

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from crossbeam.data import files, formats
from crossbeam.data.tabular import table_header, table_reader
from crossbeam.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def parse_column_names(setting: str) -> list[str]:
    """Returns the column names in the value of a setting such as `data.text`.

    >>> parse_column_names("premise, hypothesis")
    ['premise', 'hypothesis']
    """
    return [name.strip() for name in setting.split(",")]


def convert_cells_to_texts(location: str, cells: Sequence[object]) -> list[str]:
    """Returns each cell as a string.

    Raises:
        InputError: If a cell of the row at `location` is null, NaN, or neither text nor a number.
    """
    for cell in cells:
        is_nan = isinstance(cell, float) and math.isnan(cell)
        if is_nan or not isinstance(cell, str | int | float):
            raise InputError(f"{location} has a cell that is missing or is not text: {cell!r:.80}")
    return list(map(str, cells))


def read_text_rows(inputs: Any, columns: Sequence[str], has_header: bool) -> list[list[str]]:
    """Returns the texts in `columns` for each row of the `inputs` of a prediction.

    Args:
        inputs: The `os.PathLike` path of tables, a DataFrame, or an iterable of rows. Such a row is
            a sequence of texts, or one string with tabs between them.
        columns: The names or indices of the columns.
        has_header: The value of `data.header`.

    Returns:
        A list of texts for each row, which is empty for a blank line of a file.
    """
    if isinstance(inputs, os.PathLike):
        return _read_files(os.fspath(inputs), columns, has_header)
    if hasattr(inputs, "columns"):
        rows = _select_dataframe_columns(inputs, columns)
    else:
        rows = _split_listed_rows(list(inputs), len(columns))
    if any(len(row) != len(columns) for row in rows):
        raise InputError(
            f"this run reads the columns {', '.join(columns)}; give a table, "
            "or those texts with tabs between them"
        )
    return [convert_cells_to_texts(f"row {index}", row) for index, row in enumerate(rows)]


def _read_files(pattern: str, columns: Sequence[str], has_header: bool) -> list[list[str]]:
    text_rows = []
    for path in files.expand_paths([pattern], formats.TABLE_FORMATS, "a table"):
        rows = table_reader.read_rows(path, columns, has_header, include_empty_rows=True)
        text_rows += [convert_cells_to_texts(location, cells) for location, cells in rows]
    return text_rows


def _select_dataframe_columns(frame: "pd.DataFrame", columns: Sequence[str]) -> list[list[object]]:
    header = list(map(str, frame.columns))
    indices = [table_header.find_column(column, header, "the DataFrame") for column in columns]
    selected = [frame.iloc[:, index] for index in indices]
    return list(map(list, zip(*selected, strict=True)))


def _split_listed_rows(rows: Sequence[Any], column_count: int) -> list[list[object]]:
    """Returns the cells of each row, splitting a string at its tabs."""
    is_one_string = len(rows) == 1 and isinstance(rows[0], str)
    if is_one_string and formats.get_format(rows[0]) in formats.TABLE_FORMATS:
        raise InputError(
            f"{rows[0]!r} would be taken as the text itself; for a file, "
            f"give pathlib.Path({rows[0]!r})"
        )
    return [
        list(row.split("\t", column_count - 1) if isinstance(row, str) else row) for row in rows
    ]
