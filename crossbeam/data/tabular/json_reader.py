"""Streams the objects of a JSON Lines file, or of a file that holds one JSON list."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from crossbeam.data import limits
from crossbeam.errors import InputError

BLOCK_CHARACTERS = 2**16
SEPARATORS = ",[{"  # Each value in a container follows one of these.

# The location of each row, for error messages, and its cells by column name.
Records = Iterator[tuple[str, dict[str, Any]]]

_WHITESPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read_objects(text: IO[str], file_name: str, allows_list: bool) -> Records:
    """Returns an iterator over the objects in `text`, each with its location.

    Args:
        text: JSON Lines, or one JSON list of objects.
        file_name: The name of the file, for locations.
        allows_list: Whether `text` may be a list.
    """
    # The first character that is not whitespace decides the format.
    line_number = 1
    for _ in range(BLOCK_CHARACTERS):
        first_character = text.read(1)
        if not first_character.isspace():
            break
        if first_character == "\n":
            line_number += 1
    else:
        first_character = ""
    if allows_list and first_character == "[":
        return _ListReader(text, file_name).read_items()
    return _read_lines(text, file_name, first_character, line_number)


def _read_lines(text: IO[str], file_name: str, prefix: str, first_number: int) -> Records:
    """Parses JSON Lines. `prefix` is the consumed start of the line numbered `first_number`."""
    excess_empty_rows = 0
    for number in itertools.count(first_number):
        line = prefix + text.readline(limits.MAX_ROW_CHARACTERS)
        prefix = ""
        if not line:
            return
        if line.isspace():
            excess_empty_rows += 1
            limits.validate_empty_rows(excess_empty_rows, file_name, number)
            continue
        excess_empty_rows -= 1
        location = f"{file_name} line {number}"
        limits.validate_row_size(line, location, SEPARATORS)
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _create_syntax_error(location, error) from None
        yield location, _validate_object(row, line, location)


def _create_syntax_error(location: str, error: Exception | str) -> InputError:
    if isinstance(error, RecursionError):
        return limits.create_nesting_error(location)
    reason = getattr(error, "msg", error)
    return InputError(f"{location} is not JSON ({reason}); write one object per line")


def _validate_object(row: object, source: str, location: str) -> dict[str, Any]:
    """Returns `row`, which was parsed from `source`, if it is an object within the depth limit."""
    if not isinstance(row, dict):
        raise InputError(f"{location} is not a JSON object; write one object per line")
    if source.count("[") + source.count("{") > limits.MAX_NESTING_DEPTH:
        limits.validate_nesting(row, location)
    return row


class _ListReader:
    """Parses a list one item at a time, from just after its opening bracket."""

    def __init__(self, text: IO[str], file_name: str) -> None:
        self._text = text
        self._file_name = file_name
        self._buffer = ""
        self._position = 0

    def read_items(self) -> Records:
        """Yields each item, and raises InputError if anything follows the closing bracket."""
        for number in itertools.count(1):
            if self._peek_character() == "]":
                break
            location = f"{self._file_name} item {number}"
            if number > 1:
                if self._peek_character() != ",":
                    raise _create_syntax_error(location, "Expecting ',' or ']'")
                self._position += 1
                self._peek_character()
            yield location, self._parse_item(location)
        self._position += 1
        if self._peek_character():
            raise _create_syntax_error(self._file_name, "Extra data")

    def _extend_buffer(self) -> bool:
        """Doubles the unparsed part of the buffer. Returns False at the end of the file."""
        unparsed = self._buffer[self._position :]
        block = self._text.read(max(BLOCK_CHARACTERS, len(unparsed)))
        self._buffer = unparsed + block
        self._position = 0
        return bool(block)

    def _peek_character(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while True:
            match = _WHITESPACE.match(self._buffer, self._position)
            assert match is not None
            self._position = match.end()
            if self._position < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._position : self._position + 1]

    def _parse_item(self, location: str) -> dict[str, Any]:
        """Parses the object at the current position, reading more text until it is complete."""
        while True:
            try:
                row, end = _DECODER.raw_decode(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                if not self._is_truncation(error):
                    raise _create_syntax_error(location, error) from None
                limits.validate_row_size(self._buffer[self._position :], location, SEPARATORS)
                if not self._extend_buffer():
                    raise _create_syntax_error(location, error) from None
                continue
            source = self._buffer[self._position : end]
            self._position = end
            return _validate_object(row, source, location)

    def _is_truncation(self, error: Exception) -> bool:
        """Returns whether more text could complete the item that caused `error`."""
        if not isinstance(error, json.JSONDecodeError):
            return False
        # The error position is the start of the incomplete token, and only a string is long.
        is_near_end = len(self._buffer) - error.pos < 64
        return is_near_end or error.msg.startswith("Unterminated string")
