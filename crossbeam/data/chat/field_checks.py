"""Checks that a chat template renders every field that defines a conversation.

A field is rendered if a marker that is appended to it appears in the output. Finding the field's
value there proves nothing, since a short value can occur anywhere.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from crossbeam.data.chat.conversations import Conversation
from crossbeam.data.chat.message_parsing import REASONING_KEYS
from crossbeam.data.chat.template_renderer import MARKER, TemplateRenderer
from crossbeam.data.chat.template_sandbox import TemplateError
from crossbeam.storage.checksummed_files import JsonObject, JsonValue

# An attribute of `Conversation`, followed by the keys and indices that lead to a value.
type FieldPath = tuple[str | int, ...]

# Fields that only some model families define. Any other nonstandard field is metadata.
FAMILY_KEYS = (
    *("function_calls", "functions", "tools", "tool_plan", "tool_responses", "documents"),
    *("refusal", "images", "audio"),
)
TOOL_PARAMETERS_FIELD = "tools' parameters"


class Field(NamedTuple):
    """A value in a conversation that the template must render."""

    name: str  # For error messages.
    path: FieldPath
    value: object

    @property
    def message_index(self) -> int | None:
        """The index of the field's message, or None for a field of the tools or documents."""
        return int(self.path[1]) if self.path[0] == "messages" else None


def get_conversation_fields(conversation: Conversation) -> Iterator[Field]:
    """Yields the fields of the tools and the documents."""
    for index, tool in enumerate(conversation.tools or []):
        yield from _get_tool_fields(tool, ("tools", index))
    for index, document in enumerate(conversation.documents or []):
        yield Field("documents", ("documents", index), document)


def get_message_fields(conversation: Conversation, index: int, is_target: bool) -> Iterator[Field]:
    """Yields the fields of the message at `index`.

    Reasoning is included only if the message `is_target`, since templates omit it in later prompts.
    """
    message = conversation.messages[index]
    path: FieldPath = ("messages", index)
    content = message["content"]
    if not isinstance(content, str) or content.strip():
        yield Field(f"{message['role']} content", (*path, "content"), content)
    for call_index, call in enumerate(message.get("tool_calls", [])):
        yield from _get_call_fields(call, (*path, "tool_calls", call_index))
    keys = [key for key in FAMILY_KEYS if message.get(key)]
    if is_target:
        reasoning_keys = [key for key in REASONING_KEYS if str(message.get(key, "")).strip()]
        keys += reasoning_keys[:1]  # They all have the same value.
    if message.get("name") and not _repeats_call_name(conversation, index):
        keys.append("name")
    for key in keys:
        yield Field(key, (*path, key), message[key])


def is_field_rendered(
    renderer: TemplateRenderer,
    conversation: Conversation,
    field: Field,
    text: str,
    render: Callable[[Conversation], str],
    scope: Literal["prompt", "target", "conversation"] = "prompt",
) -> bool:
    """Returns whether `field` is part of what `render` returns for `conversation`.

    Args:
        renderer: The template's renderer, which caches positive results.
        conversation: The conversation that has the field.
        field: The field to check.
        text: The result of `render(conversation)`. If the field's value occurs in it, and an
            equivalent field has passed the test with a marker, that test is skipped.
        render: Renders a copy of `conversation` in which the field is marked.
        scope: The part of the template's output that `render` returns.
    """
    cache_key = (scope, _get_cache_key(conversation, field))
    value_occurs = not isinstance(field.value, str) or field.value.strip() in text
    if value_occurs and cache_key in renderer.rendered_fields:
        return True
    try:
        is_rendered = MARKER in render(_mark_field(conversation, field))
    except TemplateError:
        # The template rejects the marked value, so the original value is the only evidence.
        return value_occurs
    if is_rendered:
        renderer.rendered_fields.add(cache_key)
    return is_rendered


def create_field_error(field: Field, location: str) -> TemplateError:
    """Returns the error for the row at `location`, whose `field` the template omits."""
    if field.message_index is not None:
        location = f"message {field.message_index + 1} of {location}"
    return TemplateError(
        f"the chat template doesn't render the {field.name} of {location}; "
        "remove it, or set data.chat_template to a template that does"
    )


def _get_tool_fields(tool: JsonValue, path: FieldPath) -> Iterator[Field]:
    """Yields the name, description and parameters of a tool's definition, or else all of it."""
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        path = (*path, "function")
        tool = tool["function"]
    if not (isinstance(tool, dict) and "name" in tool):
        yield Field("tools", path, tool)
        return
    yield Field("tools", (*path, "name"), tool["name"])
    if tool.get("description"):
        yield Field("tools' description", (*path, "description"), tool["description"])
    parameters = tool.get("parameters")
    if isinstance(parameters, dict) and parameters.get("properties"):
        properties_path = (*path, "parameters", "properties")
        yield Field(TOOL_PARAMETERS_FIELD, properties_path, parameters["properties"])


def _get_call_fields(call: JsonObject, path: FieldPath) -> Iterator[Field]:
    """Yields the name and each argument of a tool call, or the whole call if it has no name."""
    if isinstance(call.get("function"), dict):
        path = (*path, "function")
        call = call["function"]
    if "name" not in call:
        yield Field("tool_calls", path, call)
        return
    yield Field("tool_calls", (*path, "name"), call["name"])
    arguments = call["arguments"]
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            yield Field("tool_calls' arguments", (*path, "arguments", key), value)
    else:
        yield Field("tool_calls' arguments", (*path, "arguments"), arguments)


def _repeats_call_name(conversation: Conversation, index: int) -> bool:
    """Returns whether the message at `index` is a tool's result whose `name` its call has too."""
    name = conversation.messages[index]["name"]
    if conversation.messages[index]["role"] != "tool":
        return False
    while index > 0 and conversation.messages[index]["role"] == "tool":
        index -= 1
    calls = conversation.messages[index].get("tool_calls", [])
    return any(field.value == name for call in calls for field in _get_call_fields(call, ()))


def _mark_field(conversation: Conversation, field: Field) -> Conversation:
    """Returns a copy of `conversation` in which `field` contains `MARKER`."""
    if field.name == TOOL_PARAMETERS_FIELD and isinstance(field.value, dict):
        value: object = field.value | {MARKER: {"type": "string", "description": "A."}}
    else:
        value = _append_marker(field.value)
    attribute = str(field.path[0])
    marked = _replace_at_path(getattr(conversation, attribute), field.path[1:], value)
    return dataclasses.replace(conversation, **{attribute: marked})


def _append_marker(value: object) -> object:
    """Appends `MARKER` to each leaf of `value`, except a `type`, which templates dispatch on."""
    if isinstance(value, dict):
        if not value:
            return {MARKER: MARKER}
        return {key: item if key == "type" else _append_marker(item) for key, item in value.items()}
    if isinstance(value, list) and value:
        return list(map(_append_marker, value))
    return f"{value}{MARKER}"


def _replace_at_path(container: JsonValue, path: FieldPath, value: object) -> JsonValue:
    """Returns a copy of `container` with `value` at `path`."""
    if not path:
        return value
    copy: JsonValue = dict(container) if isinstance(container, Mapping) else list(container)
    copy[path[0]] = _replace_at_path(container[path[0]], path[1:], value)
    return copy


def _get_cache_key(conversation: Conversation, field: Field) -> object:
    """Returns all that a template's treatment of `field` can depend on, except for its value."""
    options = (json.dumps(conversation.template_kwargs, default=str), bool(conversation.tools))
    index = field.message_index
    if index is None:
        return field.name, conversation.messages[0]["role"], options
    neighbors = conversation.messages[max(index - 1, 0) : index + 3]
    # For each of them, the role and the keys that have a value.
    structure = tuple(
        (message["role"], *filter(message.get, sorted(message))) for message in neighbors
    )
    return field.name, field.path[2:4], type(field.value), min(index, 2), structure, options
