"""Continues batches of prompts, one token at a time.

Each row has its own position, so prompts of any lengths share a batch without left padding. Array
names end in their shape: B batch, L length, V vocabulary.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.generation.decoder import Decoder, select_decode_method
from crossbeam.generation.token_sampler import TokenSampler
from crossbeam.models.language_model import LanguageModel
from crossbeam.runtime.kernel_selection import round_up_to_power_of_two

MAX_BATCH_SIZE = 64
# Lengths are rounded up to multiples of these, since each distinct shape is compiled.
CAPACITY_MULTIPLE = 64
PREFILL_MULTIPLE = 16


class SamplingOptions(NamedTuple):
    """How tokens are sampled, for all prompts of one call.

    Attributes:
        vocab_size: The tokenizer's size. Higher IDs only pad the model's table.
        temperature: Divides the logits. With 0, decoding is greedy.
        top_k: If not 0, only this many of the likeliest tokens are sampled from.
        end_tokens: Generation stops at any of these.
        top_p: Only the fewest tokens whose probabilities sum to this are sampled from.
        keep_end_token: Whether the result includes the end token.
        min_p: Only tokens with at least this fraction of the top probability are sampled from.
        repetition_penalty: Lowers the logits of tokens that the text has, as in transformers.
    """

    vocab_size: int
    temperature: float = 1.0
    top_k: int = 0
    end_tokens: Sequence[int] = ()
    top_p: float = 1.0
    keep_end_token: bool = False
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class Prompt(NamedTuple):
    """One request to continue a text.

    Attributes:
        tokens: The text so far.
        max_tokens: The maximum number of new tokens.
        seed: Seeds this prompt's sampling.
        allowed_first_tokens: A boolean mask over the vocabulary, for the first new token.
        is_done: Receives all new tokens after each step, and returns whether to stop.
        get_banned_tokens: Receives all new tokens, and returns those that may not come next.
    """

    tokens: Sequence[int]
    max_tokens: int
    seed: int = 0
    allowed_first_tokens: np.ndarray | None = None
    is_done: Callable[[list[int]], bool] | None = None
    get_banned_tokens: Callable[[list[int]], Sequence[int]] | None = None


class Generator:
    """Generates from a language model.

    Args:
        model: The model, in evaluation mode.
        context: The maximum length that the model is run on. The default is `model.context`.

    Attributes:
        method: The `decoder.DecodeMethod` that this model needs.
    """

    def __init__(self, model: LanguageModel, context: int = 0) -> None:
        self.context = context or model.context
        self._decoder = Decoder(model)
        self.method = select_decode_method(model, self._decoder, self.context)

    def __call__(self, prompts: Sequence[Prompt], options: SamplingOptions) -> list[list[int]]:
        """Returns each prompt's new tokens.

        When a text fills the context, generation continues from the second half of the context.
        """
        completions: list[list[int]] = [[] for _ in prompts]
        pending = {
            index: prompt._replace(tokens=prompt.tokens[-self.context :])
            for index, prompt in enumerate(prompts)
            if prompt.max_tokens
        }
        while pending:
            # Prompts of similar lengths share a batch.
            indexes = sorted(pending, key=lambda index: len(pending[index].tokens))
            indexes = indexes[-MAX_BATCH_SIZE:]
            batch = [pending.pop(index) for index in indexes]
            results = self._decode_batch(batch, options)
            for index, prompt, new_tokens in zip(indexes, batch, results, strict=True):
                completion = completions[index]
                completion += new_tokens
                if new_tokens[-1] in options.end_tokens:
                    if not options.keep_end_token:
                        completion.pop()
                    continue
                if not _is_done(prompts[index], completion) and len(new_tokens) < prompt.max_tokens:
                    pending[index] = self._slide_window(
                        prompts[index], prompt, new_tokens, completion
                    )
        return completions

    def _slide_window(
        self, original: Prompt, previous: Prompt, new_tokens: list[int], completion: list[int]
    ) -> Prompt:
        """Returns the prompt that continues a text which has filled the context.

        Args:
            original: The caller's prompt.
            previous: The prompt of the window that is full.
            new_tokens: The tokens that were generated in that window.
            completion: The tokens that were generated in all windows so far.
        """
        overlap_length = max(1, self.context // 2)
        return Prompt(
            tokens=[*previous.tokens, *new_tokens][-overlap_length:],
            max_tokens=previous.max_tokens - len(new_tokens),
            seed=(previous.seed + len(completion)) % 2**31,
            is_done=_prepend_tokens(original.is_done, completion),
            get_banned_tokens=_prepend_tokens(original.get_banned_tokens, completion),
        )

    def _decode_batch(self, batch: list[Prompt], options: SamplingOptions) -> list[list[int]]:
        """Returns each prompt's new tokens, up to its end token, its limit or a full context."""
        batch_size = round_up_to_power_of_two(len(batch), 1, MAX_BATCH_SIZE)
        prompts = batch + [Prompt([0], max_tokens=0)] * (batch_size - len(batch))
        prompt_lengths_B = np.array([len(prompt.tokens) for prompt in prompts], np.int32)
        limits = [min(self.context, prompt.max_tokens) for prompt in prompts]
        final_lengths_B = np.minimum(self.context + 1, prompt_lengths_B + limits)
        # The model never runs on a row's last token, so the caches have one position less.
        capacity = min(self.context, _round_up(final_lengths_B.max() - 1, CAPACITY_MULTIPLE))
        tokens_BxL = np.zeros((batch_size, capacity + 1), np.int32)
        for row, prompt in enumerate(prompts):
            tokens_BxL[row, : len(prompt.tokens)] = prompt.tokens

        # Each row's position is that of the token whose successor is sampled next.
        positions_B = prompt_lengths_B - 1
        caches = None
        if self.method == "cache":
            prefill_length = min(capacity, _round_up(prompt_lengths_B.max(), PREFILL_MULTIPLE))
            caches = self._decoder.prefill_caches(tokens_BxL[:, :prefill_length], capacity)
        elif self.method == "recurrent":
            caches = self._decoder.prefill_caches(tokens_BxL[:, :1], capacity)
            positions_B = np.zeros_like(positions_B)

        seeds_B = np.array([prompt.seed for prompt in prompts], np.uint32)
        vocab_size = options.vocab_size
        top_k = min(options.top_k or vocab_size, vocab_size) if options.temperature else 1
        while np.any(positions_B + 1 < final_lengths_B):
            is_active_B = positions_B + 1 < final_lengths_B
            sampler = _create_sampler(prompts, options, seeds_B, tokens_BxL, positions_B)
            input_positions_B = np.minimum(positions_B, capacity - 1)
            x_Bx1xW = self._decoder.run_step(tokens_BxL[:, :-1], input_positions_B, caches)
            next_tokens_B = self._decoder.sample_tokens(x_Bx1xW, sampler, vocab_size, top_k)
            positions_B[is_active_B] += 1
            # A recurrent row that is still inside its prompt discards its sample.
            for row in np.flatnonzero(is_active_B & (positions_B >= prompt_lengths_B)).tolist():
                tokens_BxL[row, positions_B[row]] = next_tokens_B[row]
                new_tokens = tokens_BxL[row, prompt_lengths_B[row] : positions_B[row] + 1]
                if next_tokens_B[row] in options.end_tokens or _is_done(prompts[row], new_tokens):
                    final_lengths_B[row] = 0
        return [
            tokens_BxL[row, prompt_lengths_B[row] : positions_B[row] + 1].tolist()
            for row in range(len(batch))
        ]


def _round_up(value: int | np.integer, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def _is_done(prompt: Prompt, new_tokens: list[int] | np.ndarray) -> bool:
    """Returns whether the prompt's `is_done` callback, if it has one, ends its generation."""
    return prompt.is_done is not None and prompt.is_done(np.asarray(new_tokens).tolist())


def _prepend_tokens[T](
    callback: Callable[[list[int]], T] | None, earlier_tokens: Sequence[int]
) -> Callable[[list[int]], T] | None:
    """Returns `callback` for a later window, whose new tokens follow `earlier_tokens`."""
    if callback is None:
        return None
    prefix = list(earlier_tokens)
    return lambda new_tokens: callback(prefix + new_tokens)


def _create_sampler(
    prompts: Sequence[Prompt],
    options: SamplingOptions,
    seeds_B: np.ndarray,
    tokens_BxL: np.ndarray,
    positions_B: np.ndarray,
) -> TokenSampler:
    """Returns the sampler of the token that follows position `positions_B` of each row."""
    is_seen_BxV = None
    if options.repetition_penalty != 1:
        is_seen_BxV = _find_seen_tokens(tokens_BxL, positions_B, options.vocab_size)
    return TokenSampler(
        seeds_B=seeds_B,
        positions_B=positions_B,
        temperature=float(options.temperature),
        top_p=options.top_p if options.top_p < 1 else None,
        is_allowed_BxV=_find_allowed_tokens(prompts, tokens_BxL, positions_B, options.vocab_size),
        min_p=options.min_p or None,
        repetition_penalty=float(options.repetition_penalty),
        is_seen_BxV=is_seen_BxV,
    )


def _find_allowed_tokens(
    prompts: Sequence[Prompt], tokens_BxL: np.ndarray, positions_B: np.ndarray, vocab_size: int
) -> np.ndarray | None:
    """Returns which tokens may follow each row's position, or None if no prompt restricts them."""
    if all(
        prompt.allowed_first_tokens is None and prompt.get_banned_tokens is None
        for prompt in prompts
    ):
        return None
    is_allowed_BxV = np.ones((len(prompts), vocab_size), bool)
    for row, prompt in enumerate(prompts):
        new_tokens = tokens_BxL[row, len(prompt.tokens) : positions_B[row] + 1].tolist()
        if prompt.allowed_first_tokens is not None and not new_tokens:
            is_allowed_BxV[row] = prompt.allowed_first_tokens
        if prompt.get_banned_tokens is not None:
            banned_tokens = prompt.get_banned_tokens(new_tokens)
            is_allowed_BxV[row, [token for token in banned_tokens if token < vocab_size]] = False
    return is_allowed_BxV


def _find_seen_tokens(
    tokens_BxL: np.ndarray, positions_B: np.ndarray, vocab_size: int
) -> np.ndarray:
    """Returns which tokens each row has, up to and including its position."""
    is_seen_BxV = np.zeros((len(tokens_BxL), vocab_size), bool)
    for row, position in enumerate(positions_B):
        is_seen_BxV[row, tokens_BxL[row, : position + 1]] = True
    return is_seen_BxV
