"""Converts the common formats of a list of messages to the one that chat templates read.

A `location` argument is the row's file and line, for error messages.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from crossbeam.errors import InputError, suggest_name
from crossbeam.storage.checksummed_files import JsonObject, JsonValue

# A parsed message has a `role` and a `content`, and may have `tool_calls` and other fields.
type Message = JsonObject

MAX_MESSAGES = 2000
KEY_ALIASES = {"from": "role", "value": "content"}
# The content of a message with one of these roles is a tool call, as JSON.
CALL_ROLES = ("function_call", "tool_call")
# The standard role for each accepted one.
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "environment": "environment",
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", *CALL_ROLES], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "tool_response"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A true value for one of WEIGHT_KEYS or TRAIN_KEYS means that the message is trained on.
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
TRAIN_KEYS = (
    *("loss", "compute_loss", "calculate_loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "train_on_turn", "learn"),
)
# A true value for one of these means that it is not.
MASK_KEYS = ("mask", "masked", "ignore", "ignore_loss", "no_loss", "skip_loss")
FLAG_KEYS = (*WEIGHT_KEYS, *TRAIN_KEYS, *MASK_KEYS)
# These mask parts of a message, which is not supported.
SPAN_FLAG_KEYS = ("train_detail", "training_detail")
# Matches the `type` of a content part, as opposed to an item of a tool's structured result.
PART_TYPE_PATTERN = re.compile(
    "text|thinking|reasoning|image|audio|video|file|document|tool_|refusal"
)


class ParsedArguments(dict[str, JsonValue]):
    """A tool call's arguments, with the JSON string from which they were parsed."""

    source: str


class JoinedParts(str):
    """A message's content, with the text parts from which it was joined."""

    parts: list[str]


class MissingContent(str):
    """The empty content of a message that has none, which some templates render differently."""


class ParsedMessages(NamedTuple):
    """The result of `parse_messages`."""

    messages: list[Message]
    masked_turns: frozenset[int]  # The indices of the assistant turns that have no loss.


def parse_json_cell(cell: object) -> JsonValue:
    """Returns the list or object in a string cell, as CSV stores them, or else `cell` itself."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def parse_json_list(cell: object) -> JsonValue:
    """Applies `parse_json_cell` to `cell`, and then to each item if the result is a list.

    The JSON type of Hugging Face's datasets library stores each item as a string.
    """
    parsed = parse_json_cell(cell)
    return list(map(parse_json_cell, parsed)) if isinstance(parsed, list) else parsed


def is_messages(cell: object) -> bool:
    """Returns whether `cell` holds a list of messages, or a single message as an object."""
    parsed = parse_json_cell(cell)
    if isinstance(parsed, list) and parsed:
        first_item = parse_json_cell(parsed[0])
    else:
        first_item = cell  # A string that holds one JSON object is plain text.
    return isinstance(first_item, dict) and ("role" in first_item or "from" in first_item)


def parse_messages(cell: object, location: str) -> ParsedMessages:
    """Returns the messages in `cell` in the standard format, and the turns that their flags mask.

    A message of one of `CALL_ROLES` is merged into the assistant message before it, if any.

    Raises:
        InputError: `cell` is not a list of valid messages.
    """
    messages: list[Message] = []
    masked_turns = set()
    unanswered_call_ids: list[str] = []
    for index, item in enumerate(_parse_items(cell, location)):
        message, original_role = _normalize_keys_and_role(item, location)
        is_trained = _parse_loss_flags(message, location)
        legacy_calls = _convert_legacy_calls(message, original_role, index, location)
        _normalize_content(message, location)
        _validate_reasoning(message, location)
        _normalize_calls(message, location)
        if message["role"] == "tool" and unanswered_call_ids:
            message.setdefault("tool_call_id", unanswered_call_ids.pop(0))
        previous = messages[-1] if messages else {}
        is_previous_trained = len(messages) - 1 not in masked_turns
        continues_turn = (
            original_role in CALL_ROLES
            and previous.get("role") == "assistant"
            and _has_only_calls(message)
            and is_trained == is_previous_trained
        )
        if continues_turn:
            previous["tool_calls"] = previous.get("tool_calls", []) + message["tool_calls"]
        else:
            if message["role"] != "tool":
                unanswered_call_ids = []
            if not is_trained:
                masked_turns.add(len(messages))
            messages.append(message)
        unanswered_call_ids += [call["id"] for call in legacy_calls]
    return ParsedMessages(messages, frozenset(masked_turns))


def parse_loss_flag(key: str, value: object, location: str) -> bool:
    """Returns whether the loss flag `key` with this `value` means that a turn is trained on.

    Raises:
        InputError: `value` is not a boolean, 0 or 1, or its meaning is ambiguous.
    """
    flag = value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            flag = json.loads(value.lower())
    if flag not in (0, 1):
        raise InputError(
            f"{location} has {key}={value!r:.40}, but a turn is either trained on or masked; "
            "use 0 or 1, or remove the field"
        )
    if key == "mask" and not isinstance(flag, bool):
        raise InputError(
            f"{location} has mask={value!r}, which trainers read in opposite ways; use mask=true "
            "or loss_mask=0 for a turn that has no loss"
        )
    return not flag if key in MASK_KEYS else bool(flag)


def get_text(message: Mapping[str, JsonValue]) -> str:
    """Returns a parsed message's content as a string. A structured result becomes JSON."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)


def get_reasoning(message: Mapping[str, JsonValue]) -> str:
    """Returns the message's reasoning, under any of `REASONING_KEYS`, or an empty string."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def get_canonical_content(message: Mapping[str, JsonValue]) -> Message:
    """Returns a parsed message without its ids, loss flags and other metadata."""
    calls = [call.get("function") or call for call in message.get("tool_calls", [])]
    return {
        "role": message["role"],
        "content": message["content"],
        "reasoning": get_reasoning(message) or None,
        "tool_calls": [_remove_call_metadata(call) for call in calls] or None,
    }


def _remove_call_metadata(call: object) -> object:
    if not isinstance(call, dict):
        return call
    return {key: value for key, value in call.items() if key not in ("id", "type")}


def _parse_items(cell: object, location: str) -> list[JsonObject]:
    """Returns the JSON objects in `cell`, which are messages in any format."""
    items = [cell] if isinstance(cell, dict) else parse_json_list(cell)
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise InputError(
            f"{location} must hold a list of messages, each with a role and its content"
        )
    if len(items) > MAX_MESSAGES:
        raise InputError(f"{location} has {len(items):,} messages; the limit is {MAX_MESSAGES:,}")
    return items


def _normalize_keys_and_role(item: JsonObject, location: str) -> tuple[Message, str]:
    """Returns a copy of `item` with standard keys and role and no nulls, and its original role."""
    message = {KEY_ALIASES.get(key, key): value for key, value in item.items() if value is not None}
    role = str(message.get("role")).strip().lower()
    if role not in ROLES:
        raise InputError(
            f"{location} has a message with the role {role!r}; {suggest_name(role, ROLES)}"
        )
    message["role"] = ROLES[role]
    return message, role


def _has_only_calls(message: Message) -> bool:
    keys = message.keys() - set(FLAG_KEYS)
    return keys == {"role", "content", "tool_calls"} and not message["content"]


def _parse_loss_flags(message: Message, location: str) -> bool:
    """Returns False if `message` is an assistant turn that its loss flags mask."""
    for key in SPAN_FLAG_KEYS:
        if message.get(key):
            raise InputError(f"{location} has {key}, but only whole turns can be masked; use loss")
    values = {key: message[key] for key in FLAG_KEYS if key in message}
    flags = {key: parse_loss_flag(key, value, location) for key, value in values.items()}
    if isinstance(message.get("label"), bool):
        values["label"] = message["label"]
        flags["label"] = message["label"]
    if message["role"] != "assistant":
        # A weight of 1 is the default in the formats that have weights, so it requests nothing.
        for key, is_trained in flags.items():
            if is_trained and key not in WEIGHT_KEYS:
                raise InputError(
                    f"{location} has {key}={values[key]!r} on a {message['role']} message, but "
                    "only assistant turns are trained on; remove the field"
                )
        return True
    if len(set(flags.values())) > 1:
        raise InputError(f"{location} has a message whose loss flags disagree: {values}; keep one")
    return all(flags.values())


def _convert_legacy_calls(
    message: Message, original_role: str, message_index: int, location: str
) -> list[JsonObject]:
    """Moves ShareGPT's or OpenAI's `function_call` to `tool_calls`, and returns the new calls."""
    if original_role in CALL_ROLES and not message.get("tool_calls"):
        legacy_value = _pop_call_from_content(message)
    elif message.get("function_call"):
        legacy_value = message.pop("function_call")
    else:
        return []
    parsed = parse_json_list(legacy_value)
    items = parsed if isinstance(parsed, list) else [parsed]
    calls = []
    for call_index, item in enumerate(items):
        function = item.get("function", item) if isinstance(item, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(
                f"{location} has the function_call {legacy_value!r:.60}; "
                'use JSON such as {"name": "add", "arguments": {"a": 1}}'
            )
        # Mistral's templates require an id of nine alphanumeric characters.
        call_id = f"c{message_index:04}{call_index:04}"
        call = {"id": call_id, "type": "function", "function": function}
        calls.append(call | item if "function" in item else call)
    message["tool_calls"] = [*message.get("tool_calls", []), *calls]
    return calls


def _pop_call_from_content(message: Message) -> JsonValue:
    """Removes and returns the call in the content of `message`. A `<think>` block remains."""
    call = message.get("content")
    message["content"] = MissingContent()
    if not isinstance(call, str):
        return call
    if reasoning := re.match(r"\s*<think>.*?</think>\s*", call, re.DOTALL):
        message["content"] = reasoning[0]
        call = call[reasoning.end() :]
    return re.sub(r"^\s*<tool_call>|</tool_call>\s*$", "", call)


def _normalize_content(message: Message, location: str) -> None:
    """Converts the content of `message` to a string, unless it is a tool's structured result."""
    has_other_data = any(message.get(key) for key in ("tool_calls", *REASONING_KEYS))
    if "content" not in message and not has_other_data:
        raise InputError(f"{location} has a message with no content")
    content = message.setdefault("content", MissingContent())
    if isinstance(content, list) and all(map(_is_content_part, content)):
        message["content"] = _join_content_parts(message, content, location)
    elif isinstance(content, int | float):
        message["content"] = str(content)
    elif not isinstance(content, str) and message["role"] != "tool":
        raise InputError(f"{location} has a message whose content is not text")


def _validate_reasoning(message: Message, location: str) -> None:
    reasoning_by_key = {key: message[key] for key in REASONING_KEYS if message.get(key)}
    for key, reasoning in reasoning_by_key.items():
        if not isinstance(reasoning, str):
            raise InputError(f"{location} has a message whose {key} is not text")
    if len(set(reasoning_by_key.values())) > 1:
        raise InputError(f"{location} has different {' and '.join(reasoning_by_key)}; keep one")


def _is_content_part(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() == {"text"} or bool(PART_TYPE_PATTERN.search(str(item.get("type"))))


def _join_content_parts(message: Message, parts: list[JsonObject], location: str) -> JoinedParts:
    """Returns the text parts joined, and appends the reasoning parts to the message's reasoning."""
    texts = []
    for part in parts:
        part_type = part.get("type") or "text"
        values = (part.get(key) for key in ("text", part_type, "content", "value"))
        text = next((value for value in values if isinstance(value, str)), None)
        is_reasoning = part_type in REASONING_KEYS
        if text is None or not (is_reasoning or part_type.endswith("text")):
            raise InputError(
                f"{location} has a message whose content is not text, but of type {part_type!r}"
            )
        for key in FLAG_KEYS:
            if part.get(key) is not None:
                raise InputError(f"{location} has {key} on a content part; set it on the message")
        if is_reasoning:
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        else:
            texts.append(text)
    joined = JoinedParts("".join(texts))
    joined.parts = texts
    return joined


def _normalize_calls(message: Message, location: str) -> None:
    """Converts the `tool_calls` of `message`, if any, to a list of calls with parsed arguments."""
    if "tool_calls" not in message:
        return
    calls = parse_json_list(message["tool_calls"]) or []
    if isinstance(calls, dict):
        calls = [calls]
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise InputError(f"{location} has tool_calls={calls!r:.60}; use a list of calls")
    message["tool_calls"] = list(map(_normalize_call, calls))


def _normalize_call(call: JsonObject) -> JsonObject:
    if isinstance(call.get("function"), dict):
        return call | {"function": _parse_arguments(call["function"])}
    return _parse_arguments(call)


def _parse_arguments(function: JsonObject) -> JsonObject:
    """Returns `function` with its `arguments` parsed, if they are a string of valid JSON.

    OpenAI's format has such strings, which most templates would encode as JSON a second time.
    """
    if "arguments" not in function and "parameters" in function:
        function = {
            "arguments" if key == "parameters" else key: value for key, value in function.items()
        }
    arguments = function.get("arguments")
    if arguments is None or arguments == "":
        return function | {"arguments": {}}
    if not isinstance(arguments, str):
        return function
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):
        return function
    if isinstance(parsed, dict):
        parsed = ParsedArguments(parsed)
        parsed.source = arguments
    return function | {"arguments": parsed}
