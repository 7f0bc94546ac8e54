"""The special tokens that an encoder model expects around one text or a pair of texts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# In a template, these token ids are placeholders for the texts.
FIRST_TEXT = -1
SECOND_TEXT = -2

# The token id and the segment id of each element of an input.
type InputTemplate = list[tuple[int, int]]


class SpecialTokenTemplate(NamedTuple):
    """The structure of an encoder's inputs, such as `[CLS] A [SEP] B [SEP]`.

    Attributes:
        single: The template for one text.
        pair: The template for two texts.
        mask_id: The id of the `[MASK]` token.
    """

    single: InputTemplate
    pair: InputTemplate
    mask_id: int

    @property
    def special_ids(self) -> list[int]:
        """The ids of the special tokens in the template for a pair."""
        return [token_id for token_id, _ in self.pair if token_id >= 0]

    def count_special_tokens(self, text_count: int) -> int:
        """Returns how many tokens `build_inputs` adds to `text_count` texts."""
        return len(self._get_template(text_count)) - text_count

    def build_inputs(
        self, texts: Sequence[np.ndarray], max_length: int
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Adds the special tokens to one or two tokenized texts.

        Args:
            texts: The token ids of each text.
            max_length: The limit on the result's length. Of a pair, the longer text is truncated
                first.

        Returns:
            The token ids, the segment ids, and whether any text was truncated.
        """
        capacity = max_length - self.count_special_tokens(len(texts))
        lengths = list(map(len, texts))
        is_truncated = sum(lengths) > capacity
        if is_truncated:
            lengths = _truncate_lengths(lengths, capacity)
        template = self._get_template(len(texts))
        elements: list[np.ndarray | list[int]] = []
        for token_id, _ in template:
            if token_id >= 0:
                elements.append([token_id])
            else:
                text_index = 0 if token_id == FIRST_TEXT else 1
                elements.append(texts[text_index][: lengths[text_index]])
        segment_ids = np.repeat([segment for _, segment in template], list(map(len, elements)))
        return np.concatenate(elements).astype(np.int32), segment_ids.astype(np.int32), is_truncated

    def _get_template(self, text_count: int) -> InputTemplate:
        return self.pair if text_count == 2 else self.single


def _truncate_lengths(lengths: Sequence[int], capacity: int) -> list[int]:
    """Returns lengths that sum to `capacity`. The shorter of two texts gets at most half."""
    truncated = list(lengths)
    *shorter_indices, longest_index = sorted(range(len(lengths)), key=lengths.__getitem__)
    for index in shorter_indices:
        truncated[index] = min(lengths[index], capacity // 2)
        capacity -= truncated[index]
    truncated[longest_index] = capacity
    return truncated
