"""Parses table rows as conversations, in the layouts of OpenAI, ShareGPT, Alpaca and TRL.

A `location` argument is the row's file and line, for error messages.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from crossbeam.data import formats
from crossbeam.data.chat.message_parsing import (
    Message,
    get_canonical_content,
    get_text,
    is_messages,
    parse_json_cell,
    parse_json_list,
    parse_loss_flag,
    parse_messages,
)
from crossbeam.data.tabular import table_reader
from crossbeam.data.tabular.table_header import normalize_name
from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.checksummed_files import JsonObject, JsonValue

# The asset that names the columns of a run on conversations.
CHAT_COLUMNS_ASSET = "chat.json"
ALPACA_COLUMNS = ["instruction", "output"]
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt")
TOOL_COLUMNS = ("tools", "functions")
# A row with one of these is a conversation, even if its prompt is plain text.
CONTEXT_COLUMNS = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, "documents", "chat_template_kwargs", "history")
FLAG_COLUMNS = ("loss_mask", "step_loss_mask", "loss_weight", "sample_weight", "weight")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")

# A row's cells, by column name.
type TableRow = Mapping[str, JsonValue]


@dataclasses.dataclass(frozen=True)
class Conversation:
    """The input of a chat template, and which assistant turns have no loss.

    Attributes:
        messages: The messages, as `parse_messages` returns them.
        tools: The schemas of the tools that the assistant may call.
        documents: The documents for retrieval-augmented generation.
        template_kwargs: Further variables of the template.
        masked_turns: The indices of the assistant messages that have no loss.
    """

    messages: list[Message]
    tools: list[JsonValue] | None = None
    documents: list[JsonValue] | None = None
    template_kwargs: Mapping[str, JsonValue] = dataclasses.field(default_factory=dict)
    masked_turns: frozenset[int] = frozenset()

    @property
    def turns(self) -> list[int]:
        """The index of each assistant message."""
        messages = enumerate(self.messages)
        return [index for index, message in messages if message["role"] == "assistant"]

    @property
    def trained_turns(self) -> list[int]:
        """The index of each assistant message that has a loss."""
        return [index for index in self.turns if index not in self.masked_turns]

    def get_canonical_content(self) -> dict[str, object]:
        """Returns the content by which duplicates are detected, which excludes all metadata."""
        messages = list(map(get_canonical_content, self.messages))
        return {"messages": messages, "tools": self.tools, "documents": self.documents}

    def replace_messages(self, messages: list[Message]) -> Self:
        """Returns a copy with these `messages`, and with all other fields unchanged."""
        return dataclasses.replace(self, messages=messages)

    def replace_message(self, index: int, message: Message) -> Self:
        """Returns a copy with `message` at `index`."""
        return self.replace_messages([*self.messages[:index], message, *self.messages[index + 1 :]])

    def truncate(self, message_count: int) -> Self:
        """Returns a copy with `messages[:message_count]`. The count may be negative."""
        return self.replace_messages(self.messages[:message_count])

    def mask_turns(self, indices: Iterable[int]) -> Self:
        """Returns a copy in which the messages at `indices` also have no loss."""
        return dataclasses.replace(self, masked_turns=self.masked_turns.union(indices))

    def concatenate(self, other: Self) -> Self:
        """Returns this conversation, followed by the messages of `other`."""
        shifted_turns = [index + len(self.messages) for index in other.masked_turns]
        return self.replace_messages(self.messages + other.messages).mask_turns(shifted_turns)


def parse_conversation(row: TableRow, columns: Sequence[str], location: str) -> Conversation:
    """Returns the conversation in `columns`, with the context from the row's other columns.

    Plain text in the first column is the user's message, and in the second the assistant's.

    Raises:
        InputError: A cell is invalid, or the response is empty.
    """
    conversation = parse_prompt(row, columns[0], location)
    for column in columns[1:]:
        response = parse_cell(row[column], "assistant", location)
        if row[column] == "":
            raise InputError(f"{location} has an empty response in {column!r}")
        # The turns of a prompt are only context, as in TRL's prompt-completion data.
        conversation = conversation.mask_turns(conversation.turns).concatenate(response)
    return add_context(conversation, row, location)


def parse_cell(cell: object, role: str, location: str) -> Conversation:
    """Returns the messages in `cell`. Plain text becomes one message with this `role`."""
    if isinstance(cell, str | int | float | None) and not is_messages(cell):
        cell = [{"role": role, "content": cell}]
    messages, masked_turns = parse_messages(cell, location)
    return Conversation(messages, masked_turns=masked_turns)


def parse_prompt(row: TableRow, column: str, location: str) -> Conversation:
    """Returns the messages in `row[column]`. Alpaca's `input` is appended to its `instruction`."""
    cell = row[column]
    if normalize_name(column) == "instruction" and not is_messages(cell):
        cells = get_filled_cells(row)
        cell = "\n\n".join(str(cells[name]) for name in ("instruction", "input") if name in cells)
    return parse_cell(cell, "user", location)


def add_context(conversation: Conversation, row: TableRow, location: str) -> Conversation:
    """Returns `conversation` with the content of the row's `CONTEXT_COLUMNS` and `FLAG_COLUMNS`.

    Raises:
        InputError: One of those cells is invalid, or the row has one of `MEDIA_COLUMNS`.
    """
    cells = get_filled_cells(row)
    media_column = next((name for name in MEDIA_COLUMNS if name in cells), None)
    if media_column:
        raise InputError(
            f"{location} has {media_column}, but the model reads only text; "
            f"remove it, or set data.ignored_columns={media_column}"
        )
    conversation = _apply_row_flags(conversation, cells, location)
    if history := parse_json_cell(cells.get("history")):
        conversation = _prepend_history(conversation, history, location)
    for name in SYSTEM_COLUMNS:
        if name in cells:
            conversation = _prepend_system_prompt(conversation, name, cells[name], location)
    kwargs = parse_json_cell(cells.get("chat_template_kwargs", {}))
    if not isinstance(kwargs, dict):
        raise InputError(f"{location} has chat_template_kwargs={kwargs!r:.60}; use a JSON object")
    return dataclasses.replace(
        conversation,
        tools=_parse_list_field(TOOL_COLUMNS, cells, kwargs, location),
        documents=_parse_list_field(["documents"], cells, kwargs, location),
        template_kwargs={
            name: value for name, value in kwargs.items() if name not in ("tools", "documents")
        },
    )


def has_context(row: TableRow) -> bool:
    """Returns whether `row` has a cell that only a chat template can render."""
    cells = get_filled_cells(row)
    if any(name in cells for name in SYSTEM_COLUMNS):
        return True
    # Other tables have columns with these names too, but those hold plain text.
    values = (parse_json_cell(cells.get(name)) for name in CONTEXT_COLUMNS)
    return any(isinstance(value, list | dict) and len(value) > 0 for value in values)


def get_filled_cells(row: TableRow) -> JsonObject:
    """Returns the cells that are neither null nor empty, by their column's normalized name."""
    return {
        normalize_name(name): cell for name, cell in row.items() if cell not in (None, "", [], {})
    }


def drop_columns(row: TableRow, names: Iterable[str]) -> JsonObject:
    """Returns `row` without the columns `names`, in any letter case."""
    dropped_names = {normalize_name(name) for name in names if name}
    return {name: cell for name, cell in row.items() if normalize_name(name) not in dropped_names}


def get_read_columns(columns: Sequence[str]) -> set[str]:
    """Returns the normalized names of all columns that `parse_conversation` reads for `columns`."""
    names = {*map(normalize_name, columns), *CONTEXT_COLUMNS, *FLAG_COLUMNS, *MEDIA_COLUMNS}
    if normalize_name(columns[0]) == "instruction":
        names.add("input")
    return names


def read_rows(file: paths.PathLike, columns: Sequence[str]) -> Iterator[tuple[str, JsonObject]]:
    """Yields each row's location and cells. The file must have `columns`."""
    for location, row in table_reader.read_named_rows(file, columns):
        yield location, remove_null_padding(row, file)


def read_first_row(file: paths.PathLike, columns: Sequence[str]) -> JsonObject | None:
    """Returns the file's first row, or None if it is missing or lacks one of `columns`."""
    try:
        _, row = next(table_reader.read_named_rows(file, columns), (None, None))
    except InputError as error:
        # For a file with several sheets, the error is not a `MissingColumnError`.
        if " has no column " not in str(error):
            raise
        return None
    return row


def remove_null_padding(row: JsonObject, file: paths.PathLike) -> JsonObject:
    """Removes the nulls with which Parquet and Arrow give every object the keys of all others.

    A null inside a JSON string is retained, even in such a file.
    """
    if formats.get_format(file) not in ("parquet", "arrow"):
        return row
    return {name: _remove_nulls(cell) for name, cell in row.items()}


def _remove_nulls(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)  # Arrow's map type is read as a list of pairs.
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_remove_nulls, value))
    return value


def _parse_list_field(
    names: Sequence[str], cells: TableRow, kwargs: JsonObject, location: str
) -> list[JsonValue] | None:
    """Returns the list in the columns `names` or in `kwargs[names[0]]`, which must all agree."""
    field_name = names[0]
    candidates = [*(cells.get(name) for name in names), kwargs.get(field_name)]
    values = [value for value in map(parse_json_list, candidates) if value and value != "null"]
    if not values:
        return None
    if any(value != values[0] for value in values):
        raise InputError(f"{location} gives {field_name} twice, with different values; keep one")
    if isinstance(values[0], dict):
        return [values[0]]
    if not isinstance(values[0], list):
        raise InputError(f"{location} has {field_name}={values[0]!r:.60}; use a JSON list")
    return values[0]


def _prepend_system_prompt(
    conversation: Conversation, column: str, cell: object, location: str
) -> Conversation:
    """Prepends `cell` as a system message, unless `conversation` already starts with that one."""
    system_prompt = parse_cell([{"role": "system", "content": cell}], "system", location)
    first_message = conversation.messages[0]
    if first_message["role"] != "system":
        return system_prompt.concatenate(conversation)
    if get_text(first_message).strip() != get_text(system_prompt.messages[0]).strip():
        raise InputError(
            f"{location} has a system message that differs from its column {column!r}; keep one"
        )
    return conversation


def _prepend_history(conversation: Conversation, history: JsonValue, location: str) -> Conversation:
    """Prepends Alpaca's earlier turns, which are pairs of a prompt and its response."""
    is_list_of_pairs = isinstance(history, list) and all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    )
    if not is_list_of_pairs or conversation.messages[0]["role"] != "user":
        raise InputError(
            f"{location} has a history that is not [prompt, response] pairs before a user "
            "message; put all turns in `messages`"
        )
    messages = []
    for prompt, response in history:
        messages.append({"role": "user", "content": prompt})
        messages.append({"role": "assistant", "content": response})
    return parse_cell(messages, "user", location).concatenate(conversation)


def _apply_row_flags(conversation: Conversation, cells: TableRow, location: str) -> Conversation:
    """Applies loss flags that a column gives for the row, per message or per assistant turn."""
    masked_turns = []
    for name in FLAG_COLUMNS:
        if name not in cells:
            continue
        turns = conversation.turns
        flags = parse_json_cell(cells[name])
        if not isinstance(flags, list):
            flags = [flags] * len(turns)
        elif len(flags) == len(conversation.messages):
            flags = [flags[index] for index in turns]
        elif len(flags) != len(turns):
            raise InputError(
                f"{location} has {len(flags)} values in {name}; give one for each of its "
                f"{len(conversation.messages)} messages"
            )
        for index, flag in zip(turns, flags, strict=True):
            if not parse_loss_flag(name, flag, location):
                masked_turns.append(index)
    return conversation.mask_turns(masked_turns)
