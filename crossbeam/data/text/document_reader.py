"""Reads documents from text files and from a column of tables, in chunks of bounded size."""

import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from crossbeam.data import formats
from crossbeam.data.tabular import table_reader
from crossbeam.errors import InputError
from crossbeam.storage import paths

TEXT_FORMATS = formats.TABLE_FORMATS | {"text", formats.UNKNOWN_FORMAT}
CHUNK_CHARACTERS = 2**16
# A chunk with no space at which to split it grows to this length.
MAX_CHUNK_CHARACTERS = 2**22

# A chunk ends before the last single space, or else the last single newline, between two words.
# Tokenizers split there anyway, so the chunks give the same tokens as the full text.
_UP_TO_LAST_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_UP_TO_LAST_NEWLINE = re.compile(r".*\w(?=\n\S)", re.DOTALL)


class TextChunk(NamedTuple):
    """A part of a document, which a tokenizer encodes in one call."""

    text: str
    starts_document: bool


def read_text_chunks(path: paths.PathLike, column: str) -> Iterator[TextChunk]:
    """Yields the chunks of a text file, which is one document, or of each row of a table.

    Args:
        path: The file.
        column: If the file is a table, the column that holds the text.

    Raises:
        InputError: The file is not UTF-8 text, or a cell of `column` is not a string.
    """
    if formats.get_format(path) not in formats.TABLE_FORMATS:
        with formats.open_decompressed(path) as stream:
            yield from _split_document(io.TextIOWrapper(stream, "utf-8-sig"), str(path))
        return
    for location, (text,) in table_reader.read_rows(path, [column]):
        if not isinstance(text, str):
            raise InputError(f"{location}: {column!r} must be text, not {text!r:.40}")
        yield from _split_document(io.StringIO(text), location)


def _split_document(document: IO[str], location: str) -> Iterator[TextChunk]:
    buffer = ""
    starts_document = True
    while True:
        new_text = document.read(max(CHUNK_CHARACTERS, len(buffer)))
        buffer += new_text
        if not buffer:
            return
        if "\0" in new_text:
            raise InputError(f"{location} is not UTF-8 text: it holds a NUL byte")
        is_exhausted = len(new_text) < CHUNK_CHARACTERS
        chunk_length = len(buffer) if is_exhausted else _find_chunk_length(buffer)
        if chunk_length is not None:
            yield TextChunk(buffer[:chunk_length], starts_document)
            buffer = buffer[chunk_length:]
            starts_document = False


def _find_chunk_length(buffer: str) -> int | None:
    """Returns the index at which to split `buffer`, or None if more text must be read first."""
    if match := _UP_TO_LAST_SPACE.match(buffer):
        return match.end()
    if len(buffer) < MAX_CHUNK_CHARACTERS:
        return None
    match = _UP_TO_LAST_NEWLINE.match(buffer)
    return match.end() if match else len(buffer)
