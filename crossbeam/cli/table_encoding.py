"""Encodes a DataFrame in the format that a file name's suffix stands for."""

import io
import json
import os
import re
from typing import TYPE_CHECKING

from crossbeam.data import formats

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

WRITABLE_FORMATS = ("delimited", "json", "parquet", "arrow")


def format_delimited(table: "pd.DataFrame", separator: str = ",") -> str:
    """Returns CSV or TSV text, with a header."""
    escaped = table.map(_escape_cell).rename(columns=_escape_cell)
    return escaped.to_csv(index=False, sep=separator)


def encode_table(table: "pd.DataFrame", file_name: str) -> bytes:
    """Returns the uncompressed content of `file_name`. An unknown suffix gets CSV."""
    file_format = formats.get_format(file_name)
    suffix = formats.get_suffix(file_name)
    if file_format == "json":
        return table.to_json(orient="records", lines=suffix != ".json", force_ascii=False).encode()
    if file_format in ("parquet", "arrow"):
        return _encode_columnar(table, file_format)
    return format_delimited(table, "\t" if suffix == ".tsv" else ",").encode()


def compress_content(content: bytes, file_name: str) -> bytes:
    """Returns `content` compressed as the last suffix of `file_name` requires, if at all."""
    compression = formats.COMPRESSIONS.get(os.path.splitext(file_name)[1].lower())
    if compression is None:
        return content
    import xopen

    buffer = io.BytesIO()
    with xopen.xopen(buffer, "wb", threads=0, format=compression) as stream:
        stream.write(content)
    return buffer.getvalue()


def _escape_cell(value: object) -> object:
    """Returns a cell's value for CSV: a list or dict as JSON, and a formula-like text escaped.

    A spreadsheet would evaluate a text that starts like a formula. An apostrophe prevents that.
    """
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str) or not re.match(r"\s*[=+@-]|[\t\r]", value):
        return value
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", value)
    return value if is_number else f"'{value}"


def _encode_columnar(table: "pd.DataFrame", file_format: str) -> bytes:
    """Returns the content of a Parquet file, or of an Arrow (Feather) file."""
    import pyarrow as pa
    import pyarrow.feather
    import pyarrow.parquet

    columns = [_convert_column(column) for _, column in table.items()]
    arrow_table = pa.table(columns, names=list(map(str, table.columns)))
    buffer = io.BytesIO()
    if file_format == "parquet":
        pyarrow.parquet.write_table(arrow_table, buffer)
    else:
        pyarrow.feather.write_feather(arrow_table, buffer)
    return buffer.getvalue()


def _convert_column(column: "pd.Series") -> "pa.Array":
    """Returns the column as an Arrow array, of JSON texts if its cells have no common type."""
    import pyarrow as pa

    try:
        array = pa.array(column, from_pandas=True)
        if "struct<>" not in str(array.type):  # Parquet has no empty struct.
            return array
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        pass
    cells = column.map(_encode_json, na_action="ignore")
    return pa.array(cells, pa.string(), from_pandas=True)


def _encode_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
