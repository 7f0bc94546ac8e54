"""Chooses the lengths to which batches of texts are padded.

Each length compiles another program, so only a few are used.
"""

from collections.abc import Callable, Sequence

import numpy as np

# The cost of compiling one more length: the work that a CPU does in that time, whichever is less.
COMPILE_FLOPS = 1e12
COMPILE_TOKENS = 30_000
TYPICAL_EPOCHS = 3
SAMPLED_BATCH_COUNT = 200


def round_up_to_bucket(length: int, max_length: int) -> int:
    """Returns the smallest bucket that holds `length` tokens, but at most `max_length`.

    The buckets are the multiples of 16 up to 128, and then two for each doubling.

    >>> [round_up_to_bucket(length, 512) for length in (5, 70, 97, 129, 400)]
    [16, 80, 112, 192, 512]
    """
    step = 16
    if length > 128:
        next_power_of_two = 1 << (length - 1).bit_length()
        step = next_power_of_two // 4
    return min(max_length, -(-length // step) * step)


def choose_min_padded_length(
    lengths: Sequence[int],
    batch_size: int,
    get_bucket: Callable[[np.ndarray], int],
    flops_per_token: float,
    texts_per_row: int = 1,
) -> int:
    """Returns the smallest bucket to use, so that a typical run is as short as possible.

    Below that length, padding a batch further costs less than compiling a program for it.

    >>> def get_bucket(batch_lengths):
    ...     return round_up_to_bucket(int(batch_lengths.max()), 64)
    >>> choose_min_padded_length([10] * 99 + [60], 16, get_bucket, 1e7)
    64
    >>> choose_min_padded_length([10] * 99_000 + [60] * 1000, 16, get_bucket, 1e7)
    16

    Args:
        lengths: The length of each training text.
        batch_size: The number of texts in a batch.
        get_bucket: Returns the padded length of a batch, given the lengths of its texts.
        flops_per_token: The cost of training on one token.
        texts_per_row: The number of texts that are packed into one row of that padded length.
    """
    rng = np.random.default_rng(0)
    sampled_indices = rng.integers(len(lengths), size=(SAMPLED_BATCH_COUNT, batch_size))
    buckets = np.array(list(map(get_bucket, np.asarray(lengths)[sampled_indices])))
    step_count = TYPICAL_EPOCHS * len(lengths) / batch_size
    tokens_per_compile = min(COMPILE_TOKENS, COMPILE_FLOPS / flops_per_token)

    def estimate_cost_in_tokens(min_length: int) -> float:
        padded_lengths = np.maximum(buckets, min_length)
        _, counts = np.unique(padded_lengths, return_counts=True)
        expected_compile_count = (1 - (1 - counts / SAMPLED_BATCH_COUNT) ** step_count).sum()
        trained_tokens = padded_lengths.mean() * step_count * batch_size / texts_per_row
        return float(trained_tokens + tokens_per_compile * expected_compile_count)

    return int(min(np.unique(buckets).tolist(), key=estimate_cost_in_tokens))
