"""Chooses `data.seq_len` so that no row of a table is truncated, unless the user has set it.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from crossbeam import config as configs
from crossbeam.data.tabular.table_reader import Row
from crossbeam.errors import InputError
from crossbeam.runtime.kernel_selection import round_up_to_power_of_two
from crossbeam.workloads.parts.tabular_dataset import PADDING_ASSET, TabularDataset

log = logging.getLogger(__name__)

SEQ_LEN_ASSET = "seq_len.json"
# A longer sequence increases a step's memory too much to be chosen without the user.
MAX_AUTOMATIC_LENGTH = 8192


@runtime_checkable
class FitsSeqLen(Protocol):
    """A workload that chooses `data.seq_len` when it is fine-tuned."""

    def fit_seq_len(self) -> None:
        """Sets `data.seq_len` from the training data, once `init_from` has set the model."""


def fit_seq_len(
    dataset: TabularDataset,
    default_length: int,
    compute_lengths: Callable[[Sequence[Row]], Sequence[int]],
) -> None:
    """Increases `data.seq_len` to a power of two that holds the longest row.

    The result is at most the model's context length. It is stored in the run's assets, so that a
    resume repeats the choice.

    Args:
        dataset: The workload's data.
        default_length: The recipe's `data.seq_len`. Any other value is the user's, and is kept.
        compute_lengths: Returns the `data.seq_len` that each row needs.

    Raises:
        InputError: If the length would exceed `MAX_AUTOMATIC_LENGTH`.
    """
    config = dataset.config
    is_explicit = "data.seq_len" in configs.get_explicit_fields(config)
    if is_explicit or config.data.seq_len != default_length:
        return
    if SEQ_LEN_ASSET not in dataset.assets and PADDING_ASSET in dataset.assets:
        return  # The run started with the default length, and its examples must not change.

    def find_longest_row() -> tuple[int, str]:
        """Returns the longest training row's length in tokens, and its location."""
        rows = dataset.split.items
        locations = [location for location, _ in rows]
        return max(zip(compute_lengths(rows), locations, strict=True))

    def choose_length() -> int:
        required_length, location = dataset.load_or_compute_summary(find_longest_row)
        context_length = dataset.text_processor.context_length
        length = round_up_to_power_of_two(required_length, default_length, context_length)
        if length > MAX_AUTOMATIC_LENGTH:
            raise InputError(
                f"{location} needs data.seq_len={required_length}, and it is chosen automatically "
                f"only up to {MAX_AUTOMATIC_LENGTH}; set it, to a lower value to truncate such rows"
            )
        if length > default_length:
            log.info(
                "data.seq_len is %d, since %s has %d tokens.", length, location, required_length
            )
        return length

    length = dataset.assets.get_or_create(SEQ_LEN_ASSET, choose_length)
    configs.override(config, {"data.seq_len": length}, explicit=False)
