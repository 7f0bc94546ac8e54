"""Detects which columns of a table hold conversations.

A layout is a list of column names: either one column of messages, or a prompt column and a
response column. The rows of one file may have different layouts.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.data import files, formats
from crossbeam.data.chat import conversations
from crossbeam.data.chat.conversations import (
    ALPACA_COLUMNS,
    MESSAGE_COLUMNS,
    SYSTEM_COLUMNS,
    Conversation,
    TableRow,
)
from crossbeam.data.chat.message_parsing import is_messages
from crossbeam.data.tabular import record_reader, table_header
from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.checksummed_files import JsonObject

STANDARD_LAYOUTS = [*([name] for name in MESSAGE_COLUMNS), ALPACA_COLUMNS, ["prompt", "completion"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatColumnsConfig(ComponentConfig):
    """The settings that name the training table and its columns."""

    train: str = from_setting("data.train")
    text: str = from_setting("data.text")
    label: str = from_setting("data.label")
    ignored_columns: str = from_setting("data.ignored_columns")


def detect_columns(config: ChatColumnsConfig, from_chat_run: bool) -> list[str] | None:
    """Returns the columns of `data.train` that hold conversations, or None if there are none.

    Only the first row of the first file is examined.

    Args:
        config: The training table and the columns that the user named.
        from_chat_run: Whether the run starts from one that trained on conversations. Prompts and
            responses in plain text are then conversations too.
    """
    file = files.find_first_file(config.train)
    columns = _get_configured_columns(config)
    if file is None or formats.get_format(file) not in formats.TABLE_FORMATS:
        return None
    if len(columns) not in (1, 2) or any(name.isdecimal() for name in columns):
        return None
    row = conversations.read_first_row(file, columns)
    if row and any(is_messages(row[name]) for name in columns):
        return columns
    if len(columns) == 2:
        if row is None:
            return None
        row = conversations.drop_columns(row, config.ignored_columns.split(","))
        return columns if from_chat_run or _has_chat_columns(row) else None
    if columns != ["text"] or (row and row["text"] is not None):
        return None
    # `data.text` has its default value, and the table has no such column.
    return _detect_standard_layout(file)


def parse_row(
    row: TableRow, columns: list[str], config: ChatColumnsConfig, location: str
) -> tuple[Conversation, list[str]]:
    """Returns the conversation in `row`, and the layout in which the row holds it.

    Args:
        row: The row's cells.
        columns: The run's layout, from `detect_columns`. It is tried after the columns that
            `config` names, and before the standard layouts.
        config: The columns that the user named.
        location: The row's file and line, for error messages.

    Raises:
        InputError: The row holds no conversation, or an invalid one.
    """
    layout = _find_row_layout(row, [_get_configured_columns(config), columns, *STANDARD_LAYOUTS])
    if layout is None:
        raise InputError(
            f"{location} holds no conversation in its columns {', '.join(row)}; "
            f"add {' and '.join(columns)}, as in the run's other rows"
        )
    # The row may spell a column's name in another letter case than the layout does.
    row_names = list(row)
    layout_cells = {
        name: row[row_names[table_header.find_column(name, row_names, location)]] for name in layout
    }
    return conversations.parse_conversation({**row, **layout_cells}, layout, location), layout


def read_any_layout(
    file: paths.PathLike, columns: Sequence[str]
) -> Iterator[tuple[str, JsonObject]]:
    """Yields each row's location and cells. Rows may have a standard layout, not `columns`."""
    required_columns: Sequence[str] = []
    if formats.get_format(file) not in record_reader.RECORD_FORMATS:
        # The reader needs column names to find a header that is below a title row.
        layouts = [columns, *STANDARD_LAYOUTS]
        present_layouts = (
            layout for layout in layouts if conversations.read_first_row(file, layout)
        )
        required_columns = next(present_layouts, columns)
    return conversations.read_rows(file, required_columns)


def _get_configured_columns(config: ChatColumnsConfig) -> list[str]:
    """Returns the column names in `data.text` and `data.label`."""
    return [name.strip() for name in [*config.text.split(","), config.label] if name.strip()]


def _has_chat_columns(row: TableRow) -> bool:
    """Returns whether `row` has a system column, even an empty one, or any other chat context."""
    has_system_column = any(table_header.normalize_name(name) in SYSTEM_COLUMNS for name in row)
    return has_system_column or conversations.has_context(row)


def _detect_standard_layout(file: paths.PathLike) -> list[str] | None:
    """Returns the first standard layout in which the first row of `file` is a conversation."""
    for layout in STANDARD_LAYOUTS:
        row = conversations.read_first_row(file, layout)
        if row and (layout == ALPACA_COLUMNS or any(is_messages(row[name]) for name in layout)):
            return layout
    return None


def _find_row_layout(row: TableRow, layouts: Sequence[list[str]]) -> list[str] | None:
    """Returns the first of `layouts` whose columns hold a conversation in `row`."""
    cells = {table_header.normalize_name(name): cell for name, cell in row.items()}
    for layout in layouts:
        values = [cells.get(table_header.normalize_name(name)) for name in layout]
        if len(layout) == 1 and is_messages(values[0]):
            return layout
        if len(layout) == 2 and None not in values and values != ["", ""]:
            return layout
    return None
