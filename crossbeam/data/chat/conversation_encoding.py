"""Tokenizes rendered conversations so that each target follows exactly its prompt's tokens."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data.chat.conversation_rendering import ChatText, Target
from crossbeam.data.text.tokenization import Tokenizer, TokensWithOffsets

# The characters that are tokenized in one call, which bounds memory.
BATCH_CHARACTERS = 2**22
# A continuation is tokenized after the first of these that does not merge with it.
CONTINUATION_PREFIXES = ("\n", "0", ".", "a")


class ChatExample(NamedTuple):
    """A sequence of tokens that is trained on as one document."""

    tokens: np.ndarray
    is_target: np.ndarray  # Whether each token has a loss.


def encode_conversations(
    tokenizer: Tokenizer, conversations: Iterable[Iterable[ChatText]]
) -> list[list[ChatExample]]:
    """Returns the examples of each conversation, given its rendered texts."""
    encoder = _ChatTextEncoder(tokenizer)
    examples: list[list[ChatExample]] = []
    batch: list[tuple[int, ChatText]] = []  # Each text, with the index of its conversation.
    character_count = 0

    def encode_batch() -> None:
        encoded = tokenizer.encode_with_offsets([chat_text.text for _, chat_text in batch])
        for (index, chat_text), tokens in zip(batch, encoded, strict=True):
            examples[index] += encoder.create_examples(chat_text, tokens)
        batch.clear()

    for conversation_index, chat_texts in enumerate(conversations):
        examples.append([])
        for chat_text in chat_texts:
            batch.append((conversation_index, chat_text))
            character_count += len(chat_text.text)
            if character_count > BATCH_CHARACTERS:
                encode_batch()
                character_count = 0
    encode_batch()
    return examples


def get_required_length(examples: Sequence[ChatExample]) -> int:
    """Returns the smallest `data.seq_len` at which none of `examples` is truncated."""
    return max((len(example.tokens) - 1 for example in examples), default=0)


class _ChatTextEncoder:
    """Converts a tokenized `ChatText` to examples."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_special = np.zeros(tokenizer.vocab_size, bool)
        self._is_special[list(tokenizer.special_tokens.values())] = True
        self._encode_cached = functools.lru_cache(maxsize=256)(self._encode_text)

    def create_examples(
        self, chat_text: ChatText, tokens: TokensWithOffsets
    ) -> Iterator[ChatExample]:
        """Yields the example of `tokens`, and one for each turn that changes its prompt's tokens.

        That happens if a token spans the end of the prompt, as one for two newlines may.
        """
        is_target = np.zeros(len(tokens.ids), bool)
        special_indices = np.flatnonzero(self._is_special[tokens.ids])
        special_ends = tokens.ends[special_indices]
        merged_targets = []
        for target in chat_text.targets:
            # Nothing merges across a special token, so the prompt is compared from its last one.
            special_count = int(np.searchsorted(special_ends, target.start, side="right"))
            tail_index = 0
            tail_offset = 0
            if special_count:
                tail_index = int(special_indices[special_count - 1])
                tail_offset = int(tokens.starts[tail_index])
            expected_ids = self._encode_cached(chat_text.text[tail_offset : target.start])
            start = tail_index + len(expected_ids)
            if np.array_equal(tokens.ids[tail_index:start], expected_ids):
                stop = int(np.searchsorted(tokens.starts, target.end))
                target_tokens = TokensWithOffsets(*(array[start:stop] for array in tokens))
                is_target[start:stop] = _compute_loss_mask(target_tokens, chat_text.text, target)
            else:
                merged_targets.append(target)
        if is_target.any():
            yield ChatExample(tokens.ids, is_target)
        for target in merged_targets:
            yield self._encode_separately(chat_text.text, target)

    def _encode_text(self, text: str) -> np.ndarray:
        return self._tokenizer.encode([text])[0]

    def _encode_separately(self, text: str, target: Target) -> ChatExample:
        """Returns an example for one turn, whose prompt and target are tokenized separately."""
        prompt_ids = self._encode_text(text[: target.start])
        ids, starts, ends = self._encode_continuation(text[target.start : target.end])
        tokens = TokensWithOffsets(ids, starts + target.start, ends + target.start)
        masks = [np.zeros(len(prompt_ids), bool), _compute_loss_mask(tokens, text, target)]
        return ChatExample(np.concatenate([prompt_ids, ids]), np.concatenate(masks))

    def _encode_continuation(self, text: str) -> TokensWithOffsets:
        """Encodes `text` without the space that SentencePiece puts before a text's first word."""
        for prefix in (*CONTINUATION_PREFIXES, ""):
            prefix_ids = self._encode_cached(prefix)
            ids, starts, ends = self._tokenizer.encode_with_offsets([prefix + text])[0]
            count = len(prefix_ids)
            if np.array_equal(ids[:count], prefix_ids):
                break
        shift = len(prefix)
        return TokensWithOffsets(ids[count:], starts[count:] - shift, ends[count:] - shift)


def _compute_loss_mask(tokens: TokensWithOffsets, text: str, target: Target) -> np.ndarray:
    """Returns which of `tokens`, which all follow the prompt, overlap `target.loss_spans`."""
    mask = np.zeros(len(tokens.ids), bool)
    for span_start, span_stop in target.loss_spans:
        # Offsets can precede the target if the prompt's last token has absorbed whitespace.
        start = target.start + span_start if span_start else -1
        mask |= tokens.compute_overlap_mask(start, target.start + span_stop)
    # A token that joins trailing whitespace with the next message's text belongs to that message.
    content_end = target.start + len(text[target.start : target.end].rstrip())
    is_in_next_message = (tokens.starts >= content_end) & (tokens.ends > target.end)
    return mask & ~is_in_next_message
