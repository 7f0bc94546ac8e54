"""Renders conversations with one chat template, after adapting them to the format that it reads.

Templates differ in what they accept and in how they end a turn. Each such property is probed once,
by rendering a small sample conversation that contains a marker.
"""

import functools
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from crossbeam.data.chat.conversations import Conversation
from crossbeam.data.chat.message_parsing import (
    FLAG_KEYS,
    REASONING_KEYS,
    JoinedParts,
    Message,
    MissingContent,
    ParsedArguments,
    get_reasoning,
    get_text,
)
from crossbeam.data.chat.template_sandbox import SandboxedTemplate, TemplateError
from crossbeam.errors import InputError
from crossbeam.storage.checksummed_files import JsonObject, JsonValue

log = logging.getLogger(__name__)

# The generation marks: Unicode noncharacters that the worker writes around `{% generation %}`.
GENERATION_START = "\ufdd0"
GENERATION_END = "\ufdd1"
# Markers are digits, which JSON escaping and case conversion leave unchanged.
MARKER = "7391468205137"
SECOND_MARKER = "5820397164829"
STANDARD_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}
RESERVED_VARIABLES = ("messages", "add_generation_prompt")
SAMPLE_LOCATION = "a sample conversation"
SAMPLE_CALL_ID = "c00000000"
SAMPLE_FUNCTION = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}},
}
SAMPLE_TOOLS = [{"type": "function", "function": SAMPLE_FUNCTION}]
SAMPLE_QUESTION = {"role": "user", "content": "Hi."}
MARKED_QUESTION = {"role": "user", "content": MARKER}
MARKED_ANSWER = {"role": "assistant", "content": MARKER}


class TurnEnding(NamedTuple):
    """How a template ends a conversation's last assistant turn.

    Attributes:
        token: The special token at which generation stops.
        is_next_header: Whether that token is written only as the start of the next message.
        separator: The text after the token.
        trailer: The text that ends every conversation, whichever role is last, as Phi-3's EOS does.
    """

    token: str
    is_next_header: bool
    separator: str
    trailer: str


def remove_generation_marks(text: str) -> str:
    """Returns `text` without the characters that delimit `{% generation %}` blocks."""
    return text.replace(GENERATION_START, "").replace(GENERATION_END, "")


class TemplateRenderer:
    """Renders conversations with one template and the tokenizer's special tokens.

    A `location` argument is the conversation's file and line, for error messages.

    Attributes:
        special_token_pattern: Matches the spelling of any special token.
        rendered_fields: The cache in which `field_checks.is_field_rendered` records its results.
    """

    def __init__(
        self,
        template: SandboxedTemplate,
        token_variables: Mapping[str, str],
        special_tokens: Collection[str],
        needs_tools: bool,
    ) -> None:
        """Renders nothing yet.

        Args:
            template: The template.
            token_variables: The template variables that spell special tokens, such as `eos_token`.
            special_tokens: The spellings of all special tokens.
            needs_tools: Whether sample conversations must have tools for this template.
        """
        self.special_token_pattern = _compile_alternatives(special_tokens)
        self.rendered_fields: set[object] = set()
        self._template = template
        self._token_variables = token_variables
        self._sample_tools = SAMPLE_TOOLS if needs_tools else None
        self._accepts_parts_by_role: dict[str, bool] = {}
        self._seen_keys = {*STANDARD_KEYS, *FLAG_KEYS}

    def render(self, conversation: Conversation, location: str, is_prompt: bool = False) -> str:
        """Returns the template's output for `conversation`.

        If `is_prompt`, it ends with the generation prompt. Otherwise it has generation marks.

        Raises:
            TemplateError: The template rejects the conversation.
        """
        messages = [self._adapt_message(message) for message in conversation.messages]
        tools = conversation.tools
        if tools:
            tools = list(map(self._adapt_tool, tools))
        variables = {
            **self._token_variables,
            **conversation.template_kwargs,
            "messages": messages,
            "tools": tools,
            "documents": conversation.documents,
            "add_generation_prompt": is_prompt,
        }
        text = self._template.render(variables, len(messages), location)
        return remove_generation_marks(text) if is_prompt else text

    def normalize_conversation(self, conversation: Conversation, location: str) -> Conversation:
        """Returns `conversation` without end tokens at the end of its assistant messages.

        Raises:
            InputError: It has a keyword that the template does not read, or a generation mark.
        """
        self._validate_template_kwargs(conversation, location)
        serialized = json.dumps(vars(conversation), ensure_ascii=False, default=str)
        if GENERATION_START in serialized or GENERATION_END in serialized:
            raise InputError(f"{location} holds U+FDD0 or U+FDD1, which are not characters")
        self._log_unread_keys(conversation, location)
        messages = list(map(self._strip_end_tokens, conversation.messages))
        return conversation.replace_messages(messages)

    @functools.cached_property
    def generation_header(self) -> str:
        """The text between the end of a user's content and the start of the assistant's."""
        return self._render_after_marker(MARKED_QUESTION, is_prompt=True)

    @functools.cached_property
    def needs_inline_reasoning(self) -> bool:
        """Whether the model reasons in `<think>` tags, but the template reads no such field."""
        if "think>" not in self._template.source:
            return False
        answer = {"role": "assistant", "content": "A.", **dict.fromkeys(REASONING_KEYS, MARKER)}
        return MARKER not in self._render_unadapted([SAMPLE_QUESTION, answer])

    @functools.cached_property
    def turn_ending(self) -> TurnEnding:
        """How the template ends an assistant turn.

        Raises:
            TemplateError: No special token ends the turn.
        """
        suffix = self._render_after_marker(SAMPLE_QUESTION, MARKED_ANSWER)
        trailer = self._find_trailer(suffix)
        suffix = suffix.removesuffix(trailer)
        if matches := list(self.special_token_pattern.finditer(suffix)):
            separator = suffix[matches[-1].end() :]
            return TurnEnding(
                matches[-1][0], is_next_header=False, separator=separator, trailer=trailer
            )
        if header := self.find_next_header(after_call=False):
            return TurnEnding(header.strip(), is_next_header=True, separator="", trailer=trailer)
        raise TemplateError(
            "the chat template ends the assistant's turn with no special token of data.tokenizer, "
            "so the model cannot learn to stop; use the template's tokenizer, or another "
            "data.chat_template"
        )

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The spellings of the tokens that end a plain answer and a tool call."""
        tokens = [self.turn_ending.token]
        sample = Conversation([SAMPLE_QUESTION, _create_sample_call({"a": MARKER})], SAMPLE_TOOLS)
        try:
            text = remove_generation_marks(self.render(sample, SAMPLE_LOCATION))
            if self.turn_ending.is_next_header:
                text += self.find_next_header(after_call=True)
        except TemplateError:
            return tokens
        if MARKER in text:
            suffix = text.rpartition(MARKER)[2].removesuffix(self.turn_ending.trailer)
            tokens += self.special_token_pattern.findall(suffix)[-1:]
        return list(dict.fromkeys(tokens))

    def find_next_header(self, after_call: bool) -> str:
        """Returns the text from the end of a turn through the first token of the next message.

        It is empty unless that token is special. GLM's models end a turn by generating it.

        Args:
            after_call: Whether the turn is a tool call, so that a tool's result follows it.
        """
        turn: Message = MARKED_ANSWER
        next_message = SAMPLE_QUESTION
        if after_call:
            turn = _create_sample_call({"a": MARKER})
            next_message = {"role": "tool", "content": "1", "tool_call_id": SAMPLE_CALL_ID}
        suffix = self._render_after_marker(SAMPLE_QUESTION, turn)
        continuation = self._render_after_marker(SAMPLE_QUESTION, turn, next_message)
        continuation = continuation.removeprefix(suffix)
        match = self.special_token_pattern.search(continuation)
        if match and not continuation[: match.start()].strip():
            return continuation[: match.end()]
        return ""

    def _find_trailer(self, answer_suffix: str) -> str:
        """Returns the end of `answer_suffix` that also ends a conversation after a user's turn."""
        matches = list(self.special_token_pattern.finditer(answer_suffix))
        if len(matches) < 2:
            return ""
        continuation = self._render_after_marker(SAMPLE_QUESTION, MARKED_ANSWER, SAMPLE_QUESTION)
        if continuation.startswith(answer_suffix):
            return ""
        question_suffix = self._render_after_marker(MARKED_QUESTION)
        candidates = (answer_suffix[match.start() :] for match in matches[1:])
        return next(filter(question_suffix.endswith, candidates), "")

    def _validate_template_kwargs(self, conversation: Conversation, location: str) -> None:
        """Raises InputError for a non-empty keyword argument that the template does not read."""
        for name, value in conversation.template_kwargs.items():
            is_read = name in self._template.get_variable_names() and name not in RESERVED_VARIABLES
            if not is_read and value not in (None, "", [], {}):
                raise InputError(
                    f"{location} has chat_template_kwargs {name}={value!r:.40}, which the chat "
                    "template doesn't read; remove it, or set another data.chat_template"
                )

    def _log_unread_keys(self, conversation: Conversation, location: str) -> None:
        """Logs, once each, the nonstandard message keys that the template's source lacks."""
        keys = {key for message in conversation.messages for key in message}
        for key in keys - self._seen_keys:
            self._seen_keys.add(key)
            if not re.search(rf"""[.'"]{re.escape(key)}\b""", self._template.source):
                log.info("The chat template doesn't read the field %r of %s.", key, location)

    def _strip_end_tokens(self, message: Message) -> Message:
        """Removes trailing end tokens from an assistant message, since the template adds one."""
        if message["role"] != "assistant":
            return message
        end_tokens = list(filter(None, [self._token_variables["eos_token"], *self.end_tokens]))
        original_text = get_text(message)
        text = original_text
        while token := next(filter(text.rstrip().endswith, end_tokens), None):
            text = text.rstrip().removesuffix(token)
        return message if text == original_text else message | {"content": text}

    def _adapt_message(self, message: Message) -> Message:
        """Returns a copy with its content, reasoning and tool calls in the template's format."""
        adapted = dict(message)
        content = message["content"]
        if isinstance(content, JoinedParts):
            if len(content.parts) > 1 and self._accepts_parts(message["role"]):
                adapted["content"] = [{"type": "text", "text": text} for text in content.parts]
        elif not isinstance(content, str) and not self._accepts_structured_results:
            adapted["content"] = get_text(message)
        if isinstance(adapted["content"], str) and self._needs_parts:
            adapted["content"] = [{"type": "text", "text": adapted["content"]}]
        if any(key in message for key in REASONING_KEYS):
            # transformers passes the reasoning under both names.
            adapted |= dict.fromkeys(["thinking", "reasoning_content"], get_reasoning(message))
        if message.get("tool_calls"):
            adapted["tool_calls"] = list(map(self._adapt_call, message["tool_calls"]))
            if isinstance(content, MissingContent) and self._accepts_missing_content:
                del adapted["content"]
        else:
            # Many templates test only for the key, and would then render no content.
            adapted.pop("tool_calls", None)
        return adapted

    def _adapt_call(self, call: JsonObject) -> JsonObject:
        """Returns a tool call with the nesting and the argument type that the template reads."""
        if "function" not in call and not self._accepts_flat_calls:
            function = {key: value for key, value in call.items() if key not in ("id", "type")}
            id_field = {"id": call["id"]} if "id" in call else {}
            call = {**id_field, "type": "function", "function": function}
        if not (isinstance(call.get("function"), dict) and self._needs_string_arguments):
            return call
        arguments = call["function"]["arguments"]
        if isinstance(arguments, ParsedArguments):
            arguments = arguments.source
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _adapt_tool(self, tool: JsonValue) -> JsonValue:
        is_flat = isinstance(tool, dict) and "name" in tool and "function" not in tool
        if is_flat and not self._accepts_flat_tools:
            function = {key: value for key, value in tool.items() if key != "type"}
            return {"type": "function", "function": function}
        return tool

    def _render_after_marker(self, *messages: Message, is_prompt: bool = False) -> str:
        """Renders a sample conversation, and returns the text after its last `MARKER`."""
        sample = Conversation(list(messages), self._sample_tools)
        text = self.render(sample, SAMPLE_LOCATION, is_prompt)
        return remove_generation_marks(text).rpartition(MARKER)[2]

    def _render_unadapted(
        self, messages: list[Message], tools: list[JsonValue] | None = None
    ) -> str:
        """Renders a sample as it is. The result is empty if the template rejects it."""
        variables = {
            **self._token_variables,
            "messages": messages,
            "tools": tools or self._sample_tools,
            "documents": None,
            "add_generation_prompt": False,
        }
        try:
            return self._template.render(variables, message_count=0, location=SAMPLE_LOCATION)
        except TemplateError:
            return ""

    def _renders_marked_call(self, call_message: Message) -> bool:
        return MARKER in self._render_unadapted([SAMPLE_QUESTION, call_message], SAMPLE_TOOLS)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether the template renders content only if it is a list of parts."""
        if MARKER in self._render_unadapted([MARKED_QUESTION]):
            return False
        return self._accepts_parts("user")

    def _accepts_parts(self, role: str) -> bool:
        """Returns whether the content of a message with this `role` may be a list of parts."""
        if role not in self._accepts_parts_by_role:
            parts = [{"type": "text", "text": text} for text in (MARKER, SECOND_MARKER)]
            message = {"role": role, "content": parts, "tool_call_id": SAMPLE_CALL_ID}
            samples: dict[str, list[Message]] = {
                "system": [message, SAMPLE_QUESTION],
                "assistant": [SAMPLE_QUESTION, message],
                "tool": [SAMPLE_QUESTION, _create_sample_call({}), message],
            }
            text = self._render_unadapted(samples.get(role, [message]))
            match = re.search(f"{MARKER}(.*){SECOND_MARKER}", text, re.DOTALL)
            # A template that expects a string prints the list, with its keys.
            self._accepts_parts_by_role[role] = match is not None and "type" not in match[1]
        return self._accepts_parts_by_role[role]

    @functools.cached_property
    def _accepts_structured_results(self) -> bool:
        """Whether the template writes a tool's result as JSON, and not as Python's `repr`."""
        result = {"role": "tool", "content": {"a": MARKER}, "tool_call_id": SAMPLE_CALL_ID}
        messages = [SAMPLE_QUESTION, _create_sample_call({}), result]
        text = self._render_unadapted(messages, SAMPLE_TOOLS)
        return MARKER in text and f"'{MARKER}'" not in text

    @functools.cached_property
    def _needs_string_arguments(self) -> bool:
        """Whether the template renders a call's arguments only if they are a JSON string."""
        arguments = {"a": MARKER}
        if self._renders_marked_call(_create_sample_call(arguments)):
            return False
        return self._renders_marked_call(_create_sample_call(json.dumps(arguments)))

    @functools.cached_property
    def _accepts_missing_content(self) -> bool:
        call_message = self._adapt_message(_create_sample_call({"a": MARKER}))
        del call_message["content"]
        return self._renders_marked_call(call_message)

    @functools.cached_property
    def _accepts_flat_calls(self) -> bool:
        """Whether a call's name and arguments may be at its top level, not under `function`."""
        return self._renders_marked_call(_create_sample_call({"a": MARKER}, is_flat=True))

    @functools.cached_property
    def _accepts_flat_tools(self) -> bool:
        tools = [SAMPLE_FUNCTION | {"name": MARKER}]
        return MARKER in self._render_unadapted([SAMPLE_QUESTION], tools)


def _compile_alternatives(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of `texts`, and prefers the longest."""
    sorted_texts = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, sorted_texts)) or "(?!)")


def _create_sample_call(arguments: object, is_flat: bool = False) -> Message:
    """Returns an assistant message that calls `SAMPLE_FUNCTION` with `arguments`."""
    function = {"name": "add", "arguments": arguments}
    call = function if is_flat else {"type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": SAMPLE_CALL_ID, **call}]}
