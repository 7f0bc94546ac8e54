"""Renders one assistant turn: the prompt that generation would see, and the target after it.

A `location` argument is the conversation's file and line, for error messages.
"""

import os
import re
from typing import NamedTuple

from crossbeam.data.chat.conversations import Conversation
from crossbeam.data.chat.message_parsing import (
    REASONING_KEYS,
    Message,
    get_canonical_content,
    get_reasoning,
    get_text,
)
from crossbeam.data.chat.template_renderer import (
    GENERATION_END,
    GENERATION_START,
    SECOND_MARKER,
    TemplateRenderer,
    remove_generation_marks,
)
from crossbeam.data.chat.template_sandbox import TemplateError

# The start and stop index of a substring.
type Span = tuple[int, int]

TAG_PATTERN = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
THINK_TAG_PATTERN = re.compile(r"</?think>")
# Texts are compared in these units, so that <think> and </think> have no common prefix.
LEXEME_PATTERN = re.compile(rf"{TAG_PATTERN.pattern}|\w+|.", re.DOTALL)
# It differs from the other markers, which a check of a field may have added to the conversation.
ALIGNMENT_MARKER = "4092718365274"


class RenderedTurn(NamedTuple):
    """An assistant turn, divided into its prompt, target and suffix.

    Attributes:
        prompt: The generation prompt for the turn.
        target: The turn, through its end token and the whitespace after that.
        suffix: What the template writes after the target if no message follows.
        loss_spans: The parts of `target` that have a loss.
        is_suffix_trained: Whether a `{% generation %}` block contains the suffix.
    """

    prompt: str
    target: str
    suffix: str
    loss_spans: list[Span]
    is_suffix_trained: bool


def render_turn(
    renderer: TemplateRenderer, conversation: Conversation, location: str
) -> RenderedTurn:
    """Renders the last message of `conversation`, which must be the assistant's.

    Raises:
        TemplateError: The template rejects the conversation, or its output has no target that
            holds the message's content and ends with a special token.
    """
    index = len(conversation.messages) - 1
    message = conversation.messages[index]
    message_location = f"message {index + 1} of {location}"
    if message.get("tool_responses"):
        raise TemplateError(
            f"{message_location} has tool_responses; give each as a message of the role tool"
        )
    prompt = _render_turn_prompt(renderer, conversation, location)
    may_reason = not prompt.rstrip().endswith("</think>")
    if may_reason and get_reasoning(message).strip() and renderer.needs_inline_reasoning:
        message = _inline_reasoning(message)
        conversation = conversation.replace_message(index, message)
    marked_text = renderer.render(conversation, location)
    text = remove_generation_marks(marked_text)
    start = _find_target_start(renderer, conversation, prompt, text, location)
    content = get_text(message)
    if not _contains_content(text[start:], content):
        if "</think>" in content and not may_reason:
            raise create_target_error("reasoning", prompt, message_location)
        # The template strips part of the content, as R1's strips the reasoning, so a placeholder
        # is rendered and then replaced. If it omits all content, the field checks reject the row.
        conversation = conversation.replace_message(index, message | {"content": SECOND_MARKER})
        placeholder_text = renderer.render(conversation, location)
        if SECOND_MARKER in placeholder_text:
            marked_text = placeholder_text.replace(SECOND_MARKER, content)
            text = remove_generation_marks(marked_text)
            start = _find_target_start(renderer, conversation, prompt, text, location, content)
            if not _contains_content(text[start:], content):
                raise create_target_error("content", prompt, message_location)
    target, suffix = _split_at_end_token(renderer, message, text[start:], message_location)
    loss_spans = _find_loss_spans(marked_text, start, target, message)
    is_suffix_trained = marked_text.endswith(GENERATION_END) and bool(suffix)
    return RenderedTurn(prompt, target, suffix, loss_spans, is_suffix_trained)


def create_target_error(field_name: str, prompt: str, message_location: str) -> TemplateError:
    """Returns the error for a turn whose target, after `prompt`, lacks the field `field_name`."""
    return TemplateError(
        f"the chat template doesn't render the {field_name} of {message_location} after its "
        f"generation prompt, which ends with {prompt[-40:]!r}; remove it, set "
        "chat_template_kwargs, or set data.chat_template to a template that does"
    )


def _render_turn_prompt(
    renderer: TemplateRenderer, conversation: Conversation, location: str
) -> str:
    """Returns the generation prompt for the last message of `conversation`."""
    if len(conversation.messages) > 1:
        return renderer.render(conversation.truncate(-1), location, is_prompt=True)
    # Few templates render a prompt for zero messages, so it is all that precedes the content.
    probe = conversation.replace_messages([{"role": "assistant", "content": SECOND_MARKER}])
    return remove_generation_marks(renderer.render(probe, location)).partition(SECOND_MARKER)[0]


def _inline_reasoning(message: Message) -> Message:
    """Returns `message` with its reasoning moved to a `<think>` block in its content."""
    content = f"<think>\n{get_reasoning(message).strip()}\n</think>\n\n{get_text(message)}"
    fields = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return fields | {"content": content}


def _contains_content(text: str, content: str) -> bool:
    """Returns whether `text` has the words of `content` in order, with any separators and case."""
    if content.strip() in text:
        return True
    position = 0
    text = text.casefold()
    for word in re.findall(r"\w+", THINK_TAG_PATTERN.sub(" ", content).casefold()):
        position = text.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return True


def _find_target_start(
    renderer: TemplateRenderer,
    conversation: Conversation,
    prompt: str,
    text: str,
    location: str,
    restored_content: str = "",
) -> int:
    """Returns the index in `text`, the rendered conversation, that corresponds to `prompt`'s end.

    `restored_content` is the content that has replaced `SECOND_MARKER` in `text`, if any.
    """
    if text.startswith(prompt):
        return len(prompt)
    # The earlier messages may be rendered differently too, so only what follows them is compared.
    prompt_tail = prompt
    text_tail = text
    if len(conversation.messages) > 1:
        index = len(conversation.messages) - 2
        previous = conversation.messages[index]
        marked_message = previous | {"content": get_text(previous) + ALIGNMENT_MARKER}
        probe = conversation.replace_message(index, marked_message)
        probe_prompt = _render_turn_prompt(renderer, probe, location)
        probe_text = remove_generation_marks(renderer.render(probe, location))
        if restored_content:
            probe_text = probe_text.replace(SECOND_MARKER, restored_content)
        prompt_tail = probe_prompt.rpartition(ALIGNMENT_MARKER)[2]
        text_tail = probe_text.rpartition(ALIGNMENT_MARKER)[2]
    if not text.endswith(text_tail):
        raise TemplateError(
            f"the chat template renders message {len(conversation.messages)} of {location} so that "
            "its start can't be found; set another data.chat_template"
        )
    return len(text) - len(text_tail) + _align_prompt(prompt_tail, text_tail)


def _align_prompt(prompt: str, text: str) -> int:
    """Returns the length of the prefix of `text` that corresponds to `prompt`.

    Both start at the end of the previous message's content. The prompt may end with a prefill,
    such as `<think>`, that the text lacks or has after different whitespace.
    """
    shared_length = 0
    for prompt_lexeme, text_lexeme in zip(
        LEXEME_PATTERN.finditer(prompt), LEXEME_PATTERN.finditer(text), strict=False
    ):
        if prompt_lexeme[0] != text_lexeme[0]:
            break
        shared_length += len(prompt_lexeme[0])
    prefill = prompt[shared_length:]
    for tag in TAG_PATTERN.finditer(prefill):
        prefill_tail = prefill[tag.start() :]
        position = text.find(prefill_tail.rstrip(), shared_length)
        if position >= 0:
            return position + len(os.path.commonprefix([prefill_tail, text[position:]]))
    return shared_length


def _split_at_end_token(
    renderer: TemplateRenderer, message: Message, text: str, message_location: str
) -> tuple[str, str]:
    """Splits `text`, which starts at a turn's target, into that target and the suffix."""
    ending = renderer.turn_ending
    turn = text.removesuffix(ending.trailer)
    if ending.is_next_header:
        if header := renderer.find_next_header(after_call=bool(message.get("tool_calls"))):
            return turn + header, ""
    elif matches := list(renderer.special_token_pattern.finditer(turn)):
        separator = turn[matches[-1].end() :]
        if separator.strip() in ("", ending.separator.strip()):
            target_length = len(turn) - len(separator.lstrip())
            return text[:target_length], text[target_length:]
    raise TemplateError(
        f"the chat template ends {message_location} with no special token of data.tokenizer, so "
        "the model cannot learn to stop; use the template's tokenizer, or another "
        "data.chat_template"
    )


def _find_loss_spans(marked_text: str, start: int, target: str, message: Message) -> list[Span]:
    """Returns the parts of `target` that have a loss. It is at `start` in the unmarked text.

    A template with `{% generation %}` blocks can exclude a part of `message`, such as its
    reasoning, and trailing whitespace. It cannot exclude markup, which the model must generate.
    """
    blocks = _find_generation_blocks(marked_text, start, len(target))
    if not blocks:
        return [(0, len(target))]
    message_parts = _list_message_parts(message)
    spans = list(blocks)
    gap_starts = [0, *(block_stop for _, block_stop in blocks)]
    gap_stops = [*(block_start for block_start, _ in blocks), len(target.rstrip())]
    for gap_start, gap_stop in zip(gap_starts, gap_stops, strict=True):
        gap_text = TAG_PATTERN.sub("", target[gap_start:gap_stop])
        if gap_start < gap_stop and not any(part in gap_text for part in message_parts):
            spans.append((gap_start, gap_stop))
    return sorted(spans)


def _find_generation_blocks(marked_text: str, target_start: int, target_length: int) -> list[Span]:
    """Returns the `{% generation %}` blocks that end after `target_start`, relative to it."""
    marks = re.finditer(f"[{GENERATION_START}{GENERATION_END}]", marked_text)
    # Each earlier mark shifts an index in the marked text by one.
    offsets = [mark.start() - mark_index - target_start for mark_index, mark in enumerate(marks)]
    blocks = zip(offsets[::2], offsets[1::2], strict=False)
    return [(max(start, 0), min(stop, target_length)) for start, stop in blocks if stop > 0]


def _list_message_parts(message: Message) -> list[str]:
    """Returns the nonempty texts of `message`: its reasoning, its content and its calls' names."""
    calls = get_canonical_content(message)["tool_calls"] or []
    texts = [get_reasoning(message), *THINK_TAG_PATTERN.split(get_text(message))]
    texts += [str(call.get("name", "")) for call in calls]
    return [text.strip() for text in texts if text.strip()]
