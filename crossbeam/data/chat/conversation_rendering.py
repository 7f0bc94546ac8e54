"""Renders a conversation as the fewest texts in which each turn follows its exact prompt.

A turn continues the previous turn's text if its prompt starts with that text. For most templates
that always holds. Where a template renders earlier turns differently, a new text starts.

A `location` argument is the conversation's file and line, for error messages.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from crossbeam.data.chat import field_checks
from crossbeam.data.chat.conversations import Conversation
from crossbeam.data.chat.field_checks import Field
from crossbeam.data.chat.template_renderer import TemplateRenderer, remove_generation_marks
from crossbeam.data.chat.template_sandbox import TemplateError
from crossbeam.data.chat.turn_rendering import RenderedTurn, Span, create_target_error, render_turn

# A conversation with more trained turns than this is rendered in windows of this many.
WINDOW_TURNS = 6


class Target(NamedTuple):
    """The position of a trained assistant turn in a text.

    Attributes:
        start: The index at which the turn starts. The text before it is its generation prompt.
        end: The index after the turn.
        loss_spans: The parts that have a loss, relative to `start`.
    """

    start: int
    end: int
    loss_spans: list[Span]


class ChatText(NamedTuple):
    """A text that becomes one training sequence.

    Attributes:
        text: The template's output.
        targets: The trained turns in `text`, in order.
        is_suffix_trained: Whether a `{% generation %}` block holds the text after the last target.
    """

    text: str
    targets: list[Target]
    is_suffix_trained: bool = False

    @property
    def text_through_targets(self) -> str:
        """The text up to the end of the last target."""
        return self.text[: self.targets[-1].end]


def render_texts(
    renderer: TemplateRenderer, conversation: Conversation, location: str
) -> Iterator[ChatText]:
    """Yields texts that hold each trained turn once, after exactly its generation prompt.

    Raises:
        InputError: The template rejects the conversation, or omits one of its fields.
    """
    conversation = renderer.normalize_conversation(conversation, location)
    if len(conversation.trained_turns) > WINDOW_TURNS:
        # An error in a window has the wrong message number, so the exact pass raises it again.
        with contextlib.suppress(TemplateError):
            if single_text := _render_in_windows(renderer, conversation, location):
                yield _append_ending(renderer, conversation, single_text, location)
                return
    previous_text = None
    for text in _render_turn_by_turn(renderer, conversation, location):
        if previous_text:
            yield previous_text
        previous_text = text
    if previous_text:
        yield _append_ending(renderer, conversation, previous_text, location)


def render_prompt(renderer: TemplateRenderer, conversation: Conversation, location: str) -> str:
    """Returns the generation prompt after the last message.

    Raises:
        InputError: The template rejects the conversation, or omits one of its fields.
    """
    conversation = renderer.normalize_conversation(conversation, location)
    prompt = renderer.render(conversation, location, is_prompt=True)
    fields = list(field_checks.get_conversation_fields(conversation))
    for index in range(len(conversation.messages)):
        fields += field_checks.get_message_fields(conversation, index, is_target=False)
    for field in fields:
        if _is_in_prompt(renderer, conversation, field, prompt, location):
            continue
        # A template may omit from later prompts a field that was in the first prompt after it.
        message_index = field.message_index or 0
        next_turn = next((turn for turn in conversation.turns if turn > message_index), None)
        if next_turn is None or not _is_in_prompt(
            renderer, conversation.truncate(next_turn), field, "", location
        ):
            raise field_checks.create_field_error(field, location)
    return prompt


def _is_in_prompt(
    renderer: TemplateRenderer, conversation: Conversation, field: Field, prompt: str, location: str
) -> bool:
    """Returns whether the generation prompt after `conversation` has `field`.

    `prompt` is that prompt, or is empty if it has not been rendered.
    """
    render = functools.partial(renderer.render, location=location, is_prompt=True)
    return field_checks.is_field_rendered(renderer, conversation, field, prompt, render)


def _render_turn_by_turn(
    renderer: TemplateRenderer, conversation: Conversation, location: str
) -> Iterator[ChatText]:
    """Renders every trained turn with all messages before it, which takes quadratic time."""
    # The fields that have not been in any prompt so far.
    pending_fields = collections.deque(field_checks.get_conversation_fields(conversation))
    text = None
    first_unchecked_index = 0
    for index in conversation.trained_turns:
        through_turn = conversation.truncate(index + 1)
        turn = render_turn(renderer, through_turn, location)
        _validate_target_fields(renderer, through_turn, turn, location)
        for context_index in range(first_unchecked_index, index):
            pending_fields += field_checks.get_message_fields(
                conversation, context_index, is_target=False
            )
        first_unchecked_index = index + 1
        context = conversation.truncate(index)
        while context.messages and pending_fields:
            if not _is_in_prompt(renderer, context, pending_fields[0], turn.prompt, location):
                break
            pending_fields.popleft()
        if text and not turn.prompt.startswith(text.text_through_targets):
            yield text
            text = None
        target = Target(len(turn.prompt), len(turn.prompt) + len(turn.target), turn.loss_spans)
        targets = [*text.targets, target] if text else [target]
        text = ChatText(turn.prompt + turn.target + turn.suffix, targets, turn.is_suffix_trained)
    if text:
        if pending_fields:
            raise field_checks.create_field_error(pending_fields[0], location)
        yield text


def _validate_target_fields(
    renderer: TemplateRenderer, conversation: Conversation, turn: RenderedTurn, location: str
) -> None:
    """Raises TemplateError unless `turn.target` has every field of the last message."""

    def render_target(marked: Conversation) -> str:
        return render_turn(renderer, marked, location).target

    def render_conversation(marked: Conversation) -> str:
        return renderer.render(marked, location)

    index = len(conversation.messages) - 1
    for field in field_checks.get_message_fields(conversation, index, is_target=True):
        is_rendered = functools.partial(
            field_checks.is_field_rendered, renderer, conversation, field
        )
        if is_rendered(turn.target, render_target, "target"):
            continue
        if is_rendered("", render_conversation, "conversation"):
            raise create_target_error(field.name, turn.prompt, f"message {index + 1} of {location}")
        raise field_checks.create_field_error(field, location)


def _render_in_windows(
    renderer: TemplateRenderer, conversation: Conversation, location: str
) -> ChatText | None:
    """Returns the conversation as one text in linear time, or None if it may need several.

    Each window holds the messages before the first turn, the previous window's last turn and up to
    `WINDOW_TURNS` more. The windows' new parts are concatenated, and the result is used only if it
    equals the rendering of the full conversation.
    """
    preamble = conversation.truncate(conversation.turns[0])
    trained_turns = conversation.trained_turns
    text = ""
    targets: list[Target] = []
    window_start = len(preamble.messages)
    for offset in range(0, len(trained_turns), WINDOW_TURNS):
        new_turns = trained_turns[offset : offset + WINDOW_TURNS]
        window_messages = _slice_messages(conversation, window_start, new_turns[-1] + 1)
        window = preamble.concatenate(window_messages)
        window_text, *further_texts = _render_turn_by_turn(renderer, window, location)
        if further_texts:
            return None
        overlap_length = window_text.targets[0].end if targets else 0
        shift = len(text) - overlap_length
        text += window_text.text_through_targets[overlap_length:]
        for target in window_text.targets[-len(new_turns) :]:
            targets.append(Target(target.start + shift, target.end + shift, target.loss_spans))
        window_start = new_turns[-1]
    last_turn = render_turn(renderer, conversation.truncate(trained_turns[-1] + 1), location)
    if last_turn.prompt + last_turn.target != text or len(last_turn.prompt) != targets[-1].start:
        return None
    return ChatText(text + last_turn.suffix, targets, last_turn.is_suffix_trained)


def _slice_messages(conversation: Conversation, start: int, stop: int) -> Conversation:
    """Returns a copy with `messages[start:stop]`, in which the same turns are masked."""
    masked_turns = frozenset(
        index - start for index in range(start, stop) if index in conversation.masked_turns
    )
    messages = conversation.messages[start:stop]
    return dataclasses.replace(conversation, messages=messages, masked_turns=masked_turns)


def _append_ending(
    renderer: TemplateRenderer, conversation: Conversation, last_text: ChatText, location: str
) -> ChatText:
    """Returns `last_text` with what follows the last trained turn.

    Further messages have no loss. A final EOS has one if the template marks it as generated.
    """
    if conversation.trained_turns[-1] < len(conversation.messages) - 1:
        full_text = remove_generation_marks(renderer.render(conversation, location))
        if full_text.startswith(last_text.text_through_targets):
            return last_text._replace(text=full_text)
        return last_text
    if not last_text.is_suffix_trained:
        return last_text
    start, end, loss_spans = last_text.targets[-1]
    suffix_span = (end - start, len(last_text.text) - start)
    extended_target = Target(start, len(last_text.text), [*loss_spans, suffix_span])
    return last_text._replace(targets=[*last_text.targets[:-1], extended_target])
