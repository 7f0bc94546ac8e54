"""Reads a language model's prompts, as texts or as messages, from a table or a list."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from crossbeam.data import files, formats
from crossbeam.data.chat import conversations
from crossbeam.data.chat.message_parsing import is_messages
from crossbeam.errors import InputError

# These are tried, in order, after the columns that the run was trained on.
DEFAULT_PROMPT_COLUMNS = ("prompt", "messages", "conversations", "instruction", "text")


class PromptRow(NamedTuple):
    """A row's location for error messages, the name of its prompt column, and all of its cells."""

    location: str
    column: str
    cells: dict[str, Any]

    @property
    def prompt(self) -> object:
        """The text or the list of messages."""
        return self.cells[self.column]


def is_single_prompt(inputs: object) -> bool:
    """Returns whether `inputs` is a text, a text file or one list of messages."""
    if isinstance(inputs, os.PathLike):
        path = files.find_first_file(os.fspath(inputs))
        return path is None or formats.get_format(path) not in formats.TABLE_FORMATS
    return isinstance(inputs, str) or is_messages(inputs)


def read_prompt_rows(inputs: Any, columns: Sequence[str]) -> list[PromptRow]:
    """Returns the rows of `inputs`.

    Args:
        inputs: The `os.PathLike` path of tables, a DataFrame, or a list of prompts or of dicts.
        columns: Candidates for the prompt column, of which the first that exists is used.

    Raises:
        InputError: If a file or a row has none of `columns`.
    """
    if isinstance(inputs, os.PathLike):
        return _read_files(os.fspath(inputs), columns)
    is_dataframe = hasattr(inputs, "columns")
    records = json.loads(inputs.to_json(orient="records")) if is_dataframe else inputs
    rows = []
    for index, record in enumerate(records):
        cells = record if isinstance(record, dict) else {columns[0]: record}
        location = f"row {index}"
        column = _find_prompt_column(cells.__contains__, columns, location)
        rows.append(PromptRow(location, column, cells))
    return rows


def _read_files(pattern: str, columns: Sequence[str]) -> list[PromptRow]:
    rows = []
    for path in files.expand_paths([pattern], formats.TABLE_FORMATS, "a table"):
        column = _find_prompt_column(functools.partial(_has_column, path), columns, str(path))
        for location, cells in conversations.read_rows(path, [column]):
            rows.append(PromptRow(location, column, cells))
    return rows


def _has_column(path: str, column: str) -> bool:
    return bool(conversations.read_first_row(path, [column]))


def _find_prompt_column(
    has_column: Callable[[str], bool], columns: Sequence[str], location: str
) -> str:
    for column in columns:
        if has_column(column):
            return column
    raise InputError(
        f"{location} has no prompt; name its column {' or '.join(dict.fromkeys(columns))}"
    )
