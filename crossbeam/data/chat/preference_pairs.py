"""Parses a row of DPO data as two conversations, each of which includes the full prompt.

A pair has two sides: the prompt with the chosen response, and the prompt with the rejected one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from crossbeam.data.chat import conversations
from crossbeam.data.chat.conversations import Conversation, TableRow
from crossbeam.data.chat.message_parsing import get_text, is_messages
from crossbeam.data.tabular import table_header
from crossbeam.errors import InputError

# These hold the prompt in a row that lacks the prompt column of `data.text`.
PROMPT_COLUMNS = (*conversations.MESSAGE_COLUMNS, "instruction", "question", "input")


class PreferencePair(NamedTuple):
    """A chosen and a rejected conversation.

    Attributes:
        prompt: The messages with which both conversations start.
        sides: The chosen and the rejected conversation, in which the prompt's turns are masked.
    """

    prompt: Conversation
    sides: list[Conversation]


def find_prompt_column(row: TableRow, column: str, sides: Sequence[str]) -> str | None:
    """Returns the name of the column that holds the prompt, as `row` spells it, if there is one.

    Args:
        row: The row's cells.
        column: The prompt's column according to `data.text`.
        sides: The columns of the chosen and the rejected response.
    """
    filled_cells = conversations.get_filled_cells(row)
    candidates = [table_header.normalize_name(column)]
    if any(is_messages(row[side]) for side in sides):
        first_roles = {_get_first_role(row[side]) for side in sides}
        if first_roles == {"assistant"}:
            candidates += PROMPT_COLUMNS
    row_names = {table_header.normalize_name(name): name for name in row}
    return next((row_names[name] for name in candidates if name in filled_cells), None)


def parse_pair(
    row: TableRow, prompt_column: str | None, sides: Sequence[str], location: str
) -> PreferencePair:
    """Returns the preference pair in `row`.

    Args:
        row: The row's cells.
        prompt_column: The result of `find_prompt_column`.
        sides: The columns of the chosen and the rejected response. Each may hold only the
            response, or a conversation that includes the prompt.
        location: The row's file and line, for error messages.

    Raises:
        InputError: The row has no prompt, or one that conflicts with its conversations.
    """
    chats = [conversations.parse_cell(row[side], "assistant", location) for side in sides]
    if prompt_column:
        prompt = conversations.parse_prompt(row, prompt_column, location)
        is_plain_text = not is_messages(row[prompt_column])
        chats = [_prepend_prompt(prompt, chat, is_plain_text, location) for chat in chats]
    for side, chat in zip(sides, chats, strict=True):
        if len(chat.turns) == len(chat.messages):
            raise InputError(f"{location} has no prompt, neither in a column nor in {side!r}")
    chosen, rejected = (conversations.add_context(chat, row, location) for chat in chats)
    shared_count = _count_shared_messages(chosen, rejected)
    masked_chats = [chat.mask_turns(range(shared_count)) for chat in (chosen, rejected)]
    return PreferencePair(chosen.truncate(shared_count), masked_chats)


def _get_first_role(cell: object) -> str:
    try:
        return str(conversations.parse_cell(cell, "assistant", "").messages[0]["role"])
    except InputError:
        return ""  # `parse_pair` raises the error, with the row's location.


def _count_shared_messages(chosen: Conversation, rejected: Conversation) -> int:
    """Returns the length of the common prefix, which never includes either last message."""
    shared_count = 0
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first != second:
            break
        shared_count += 1
    return shared_count


def _prepend_prompt(
    prompt: Conversation, side: Conversation, is_plain_text: bool, location: str
) -> Conversation:
    """Returns `side` after `prompt`, unless it already includes that, as in UltraFeedback."""
    count = len(prompt.messages)
    prompt_texts = _get_roles_and_texts(prompt)
    side_texts = _get_roles_and_texts(side)
    if side_texts[:count] == prompt_texts and len(side_texts) > count:
        return side.mask_turns(range(count))
    if side.messages[0]["role"] == "assistant":
        return prompt.concatenate(side)
    if any(side_texts[start : start + count] == prompt_texts for start in range(len(side_texts))):
        return side
    if is_plain_text:
        _, prompt_text = prompt_texts[0]
        if any(prompt_text in text for _, text in side_texts):
            return side
        if any(role == "user" for role, _ in side_texts):
            raise InputError(
                f"{location} has full conversations, and a prompt that is in none of their "
                "messages; remove the prompt, or give it as a list of messages"
            )
    return prompt.concatenate(side)


def _get_roles_and_texts(conversation: Conversation) -> list[tuple[str, str]]:
    """Returns each message's role, and its content with normalized whitespace."""
    return [
        (message["role"], " ".join(get_text(message).split())) for message in conversation.messages
    ]
