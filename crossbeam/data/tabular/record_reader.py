"""Reads the formats in which every cell has a column name: JSON, Parquet and Arrow."""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from typing import IO

from crossbeam.data import formats
from crossbeam.data.tabular import json_reader, table_header
from crossbeam.data.tabular.json_reader import Records
from crossbeam.errors import InputError
from crossbeam.storage import outages, paths

COLUMNAR_FORMATS = ("parquet", "arrow")
RECORD_FORMATS = ("json", *COLUMNAR_FORMATS)


def read_records(path: paths.PathLike, columns: Sequence[str] = ()) -> Records:
    """Yields the location of each row, and its cells by column name.

    Args:
        path: A file in one of `RECORD_FORMATS`.
        columns: The columns that the caller needs. If the file has all of them, the other columns
            may be omitted.
    """
    file_format = formats.get_format(path)
    if file_format == "json":
        with formats.open_decompressed(path) as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig")
            allows_list = formats.get_suffix(path) == ".json"
            yield from json_reader.read_objects(text, str(path), allows_list)
        return
    from crossbeam.data.tabular import columnar_reader  # Slow to import.

    with _open_columnar_file(path) as stream:
        rows = columnar_reader.read_rows(stream, str(path), file_format, columns)
        for number, row in enumerate(rows, 1):
            yield f"{path} row {number}", row


def read_column_names(path: paths.PathLike) -> list[str]:
    """Returns the column names in the schema of a Parquet or Arrow file."""
    from crossbeam.data.tabular import columnar_reader  # Slow to import.

    with _open_columnar_file(path) as stream:
        return list(columnar_reader.read_schema(stream, formats.get_format(path)).names)


def is_class_label(path: paths.PathLike, column: str) -> bool:
    """Returns whether Hugging Face's `datasets` wrote `column` of the file as a `ClassLabel`."""
    file_format = formats.get_format(path)
    if file_format not in COLUMNAR_FORMATS:
        return False
    from crossbeam.data.tabular import columnar_reader  # Slow to import.

    with _open_columnar_file(path) as stream:
        schema = columnar_reader.read_schema(stream, file_format)
    column_name = schema.names[table_header.find_column(column, schema.names, str(path))]
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return bool(features[column_name]["_type"] == "ClassLabel")
    except (KeyError, TypeError, ValueError):
        return False


@contextlib.contextmanager
def _open_columnar_file(path: paths.PathLike) -> Iterator[IO[bytes]]:
    """Opens a seekable stream, and converts pyarrow's errors in the `with` block to InputError."""
    import pyarrow  # Slow to import.

    with formats.open_decompressed(path, seekable=True) as stream:
        try:
            with outages.detect_outage(path):
                yield stream
        except (pyarrow.ArrowException, OSError) as error:
            format_name = formats.get_format(path).title()
            raise InputError(f"{path} is not a readable {format_name} file: {error}") from None
