"""Builds a causal language model's examples from prompts and responses.

An example has `tokens` and equally long `targets`, in which `PADDING_ID` marks a position without a
loss. A packed example also has `documents`, the document ID of each token.
"""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from crossbeam.data.text.token_sequences import PADDING_ID
from crossbeam.data.text.tokenization import Tokenizer

type LmExample = dict[str, np.ndarray]


def prepend_bos(tokenizer: Tokenizer, token_ids: np.ndarray) -> list[int]:
    """Returns a prompt that starts with the tokenizer's prefix, and has at least one token."""
    prompt_ids: list[int] = token_ids.tolist()
    prefix_ids = tokenizer.prefix_ids
    if prompt_ids[: len(prefix_ids)] != prefix_ids:
        prompt_ids = prefix_ids + prompt_ids
    return prompt_ids or [tokenizer.eos_id or 0]


def append_eos(tokenizer: Tokenizer, response_ids: list[int]) -> list[int]:
    """Returns a response that ends with exactly one EOS token, if the tokenizer has one.

    EOS tokens in `response_ids` that only whitespace follows are removed first.
    """
    if tokenizer.eos_id is None:
        return response_ids
    while tokenizer.eos_id in response_ids:
        last_eos = len(response_ids) - 1 - response_ids[::-1].index(tokenizer.eos_id)
        if tokenizer.decode(response_ids[last_eos + 1 :], keep_special=True).strip():
            break
        response_ids = response_ids[:last_eos]
    return [*response_ids, tokenizer.eos_id]


def tokenize_prompts_and_responses(
    tokenizer: Tokenizer, prompts: Sequence[str], responses: Sequence[str]
) -> list[tuple[list[int], list[int]]]:
    """Returns the prompt's and the response's token IDs for each pair.

    Each pair is tokenized as one text. A token that spans the boundary belongs to the response.
    """
    encodings = tokenizer.encode_with_offsets(list(map(operator.add, prompts, responses)))
    pairs = []
    for prompt, encoding in zip(prompts, encodings, strict=True):
        is_response = encoding.compute_overlap_mask(len(prompt))
        prompt_length = int(np.count_nonzero(~is_response))
        prompt_ids = prepend_bos(tokenizer, encoding.ids[:prompt_length])
        pairs.append((prompt_ids, encoding.ids[prompt_length:].tolist()))
    return pairs


def make_shifted_example(tokens: np.ndarray, is_target: np.ndarray) -> LmExample:
    """Returns the example that predicts each token that `is_target` from the tokens before it.

    >>> example = make_shifted_example(np.array([5, 6, 7]), np.array([False, False, True]))
    >>> example["targets"].tolist()
    [-1, 7]
    """
    tokens = np.asarray(tokens, np.int32)
    return {"tokens": tokens[:-1], "targets": np.where(is_target, tokens, PADDING_ID)[1:]}


def make_sft_example(prompt_ids: list[int], response_ids: list[int], max_tokens: int) -> LmExample:
    """Returns an example whose targets are the response.

    A pair of over `max_tokens` loses the prompt's start, down to half of `max_tokens`, and then
    the response's end.
    """
    max_prompt_length = max(max_tokens // 2, max_tokens - len(response_ids))
    prompt_ids = prompt_ids[-max_prompt_length:]
    tokens = np.array(prompt_ids + response_ids)[:max_tokens]
    return make_shifted_example(tokens, np.arange(len(tokens)) >= len(prompt_ids))


def concatenate_examples(
    examples: Sequence[Mapping[str, np.ndarray]], document_ids: Sequence[int] | None = None
) -> LmExample:
    """Returns `examples` packed into one. Their `document_ids` count from 0 by default."""
    ids = np.array(document_ids or range(len(examples)), np.int32)
    lengths = [len(example["tokens"]) for example in examples]
    packed = {name: np.concatenate([example[name] for example in examples]) for name in examples[0]}
    return packed | {"documents": np.repeat(ids, lengths)}
