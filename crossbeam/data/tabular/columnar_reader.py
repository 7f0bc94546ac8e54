"""Streams the rows of Parquet and Arrow files, within the limits of `crossbeam.data.limits`."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from crossbeam.data import limits

BATCH_ROWS = 256
VALUE_BYTES = 8  # The minimum size of a value in a Python list.
LARGE_DICTIONARY_BYTES = 2**22


def read_schema(stream: IO[bytes], file_format: str) -> pyarrow.Schema:
    """Returns the schema of a file whose `file_format` is "parquet" or "arrow"."""
    if file_format == "parquet":
        return pyarrow.parquet.ParquetFile(stream).schema_arrow
    if _is_arrow_file(stream):
        return pyarrow.ipc.open_file(stream).schema
    return pyarrow.ipc.open_stream(stream).schema


def read_rows(
    stream: IO[bytes], file_name: str, file_format: str, columns: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yields the cells of each row, by column name.

    Args:
        stream: The seekable content of the file.
        file_name: The name of the file, for error messages.
        file_format: "parquet" or "arrow".
        columns: If a Parquet file has all of these, its other columns are not read.

    Raises:
        InputError: The decoded data exceeds the file's expansion limit.
    """
    file_bytes = limits.get_stream_size(stream)
    if file_format == "parquet":
        batches = _read_parquet_batches(stream, file_name, file_bytes, list(columns))
    else:
        batches = _read_arrow_batches(stream, file_name, file_bytes)
    expanded_bytes = 0
    for batch in batches:
        # A dictionary's entry is stored once, and is copied for each row that refers to it.
        expanded_bytes += _get_decoded_bytes(batch)
        limits.validate_expansion(file_name, file_bytes, expanded_bytes)
        for start in range(0, batch.num_rows, BATCH_ROWS):
            yield from batch.slice(start, BATCH_ROWS).to_pylist()


def _get_decoded_bytes(batch: pyarrow.RecordBatch) -> int:
    """Returns the size of `batch` with its dictionary-encoded columns decoded."""
    total_bytes = max(batch.get_total_buffer_size(), VALUE_BYTES * batch.num_rows)
    for column in batch.columns:
        if pyarrow.types.is_dictionary(column.type):
            total_bytes += (
                _get_dictionary_expansion(column) - column.dictionary.get_total_buffer_size()
            )
    return total_bytes


def _get_dictionary_expansion(column: pyarrow.DictionaryArray) -> int:
    """Returns the total length of the strings that the rows of `column` refer to."""
    from pyarrow import compute  # Slow to import.

    try:
        lengths = compute.binary_length(column.dictionary)
    except pyarrow.ArrowNotImplementedError:  # The entries are not strings.
        return 0
    return compute.sum(lengths.take(column.indices)).as_py() or 0


def _read_parquet_batches(
    stream: IO[bytes], file_name: str, file_bytes: int, columns: list[str]
) -> Iterator[pyarrow.RecordBatch]:
    parquet_file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    # If a column is missing, all are read, so that the caller's error can list the existing ones.
    has_columns = bool(columns) and set(columns) <= set(parquet_file.schema_arrow.names)
    row_groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
    chunks = [group.column(index) for group in row_groups for index in range(group.num_columns)]
    declared_bytes = sum(
        max(chunk.total_uncompressed_size, VALUE_BYTES * chunk.num_values) for chunk in chunks
    )
    limits.validate_expansion(file_name, file_bytes, declared_bytes)
    # Every row of a batch could be a copy of one entry that is as large as an entire chunk.
    has_dense_chunk = any(
        chunk.total_uncompressed_size
        > max(LARGE_DICTIONARY_BYTES, limits.MAX_EXPANSION_RATIO * chunk.total_compressed_size)
        for chunk in chunks
    )
    batch_rows = 1 if has_dense_chunk else BATCH_ROWS
    yield from parquet_file.iter_batches(batch_rows, columns=columns if has_columns else None)


def _is_arrow_file(stream: IO[bytes]) -> bool:
    """Returns True for Arrow's file format (Feather), and False for its stream format.

    Hugging Face's `datasets` writes the stream format.
    """
    stream.seek(0)
    magic = stream.read(6)
    stream.seek(0)
    return magic == b"ARROW1"


def _read_arrow_batches(
    stream: IO[bytes], file_name: str, file_bytes: int
) -> Iterator[pyarrow.RecordBatch]:
    is_file_format = _is_arrow_file(stream)
    stream.seek(8 if is_file_format else 0)  # The file format is its magic number, then a stream.
    limits.validate_expansion(file_name, file_bytes, _get_declared_arrow_bytes(stream))
    stream.seek(0)
    if is_file_format:
        reader = pyarrow.ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(stream)


def _get_declared_arrow_bytes(stream: IO[bytes]) -> int:
    """Returns the decompressed size of the compressed buffers, without decompressing them.

    pyarrow decompresses an entire batch at once, and does not expose its size beforehand.
    """
    total_bytes = 0
    with contextlib.suppress(pyarrow.ArrowException, struct.error):  # The reader reports these.
        for message in pyarrow.ipc.MessageReader.open_stream(stream):
            if message.type == "schema":
                continue
            sizes = _get_decompressed_buffer_sizes(message)
            if sizes is None:
                break
            total_bytes += sum(sizes)
    return total_bytes


def _get_decompressed_buffer_sizes(message: pyarrow.ipc.Message) -> list[int] | None:
    """Returns the decompressed size of each buffer, or None if `message` is not compressed.

    The field indices are those of Arrow's Message.fbs.
    """
    metadata = message.metadata.to_pybytes()
    (root,) = struct.unpack_from("<I", metadata)
    batch = _dereference_flatbuffer_field(metadata, root, 2)  # Message.header
    if batch and message.type == "dictionary":
        batch = _dereference_flatbuffer_field(metadata, batch, 1)  # DictionaryBatch.data
    if not batch or not _dereference_flatbuffer_field(
        metadata, batch, 3
    ):  # RecordBatch.compression
        return None
    buffers = _dereference_flatbuffer_field(metadata, batch, 2)  # RecordBatch.buffers
    (buffer_count,) = struct.unpack_from("<I", metadata, buffers)
    sizes = []
    for index in range(buffer_count):
        offset, length = struct.unpack_from("<qq", metadata, buffers + 4 + 16 * index)
        if length:  # A buffer starts with its decompressed size, or -1 if it is uncompressed.
            (size,) = struct.unpack_from("<q", message.body, offset)
            sizes.append(max(size, length))
    return sizes


def _dereference_flatbuffer_field(content: bytes, table: int, field_index: int) -> int:
    """Returns the position that a table's reference field points to, or 0 if it is absent."""
    (vtable_distance,) = struct.unpack_from("<i", content, table)
    vtable = table - vtable_distance
    (vtable_bytes,) = struct.unpack_from("<H", content, vtable)
    entry = 4 + 2 * field_index
    if entry >= vtable_bytes:
        return 0
    (field_offset,) = struct.unpack_from("<H", content, vtable + entry)
    if not field_offset:
        return 0
    (distance,) = struct.unpack_from("<I", content, table + field_offset)
    return int(table + field_offset + distance)
