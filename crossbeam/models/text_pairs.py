"""Packs BERT's texts two to a row, the shortest with the longest, which leaves little padding.

Unlike `data.row_packing`, this runs inside the compiled step, so all of its shapes are static.
Array names end in their shape: B texts, L their length, H half as many rows, R a row's length,
W width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def compute_packed_length(lengths: np.ndarray) -> int:
    """Returns the row length that `pair_texts` needs, where each last axis of `lengths` is a batch.

    >>> compute_packed_length(np.array([3, 9, 5, 6]))
    12
    """
    sorted_lengths = np.sort(lengths)
    return int((sorted_lengths + sorted_lengths[..., ::-1]).max())


class TextPairs(NamedTuple):
    """The arrangement of a batch's texts in packed rows."""

    text_indexes_HxR: jax.Array  # The text of each token, or -1 for padding.
    positions_HxR: jax.Array  # Each token's position in its text.
    starts_Hx2: jax.Array  # Where each row's two texts start.
    slots_B: jax.Array  # Each text's index in `starts_Hx2.ravel()`.

    def pack_rows(self, values_BxL: jax.Array) -> jax.Array:
        """Returns a value for each token of the packed rows, H x R."""
        return values_BxL[self.text_indexes_HxR, self.positions_HxR]

    def gather_first_tokens(self, x_HxRxW: jax.Array) -> jax.Array:
        """Returns the vector of each text's first token, in the batch's order, B x 1 x W."""
        x_Hx2xW = jnp.take_along_axis(x_HxRxW, self.starts_Hx2[..., None], 1)
        return x_Hx2xW.reshape(-1, 1, x_Hx2xW.shape[-1])[self.slots_B]


def pair_texts(lengths_B: jax.Array, packed_length: int) -> TextPairs:
    """Arranges an even number of texts in rows of `packed_length`, each with its shorter first."""
    order_B = jnp.argsort(lengths_B)
    row_count = len(lengths_B) // 2
    short_texts_Hx1 = order_B[:row_count, None]
    long_texts_Hx1 = order_B[::-1][:row_count, None]
    short_lengths_Hx1 = lengths_B[short_texts_Hx1]
    columns_R = jnp.arange(packed_length)
    is_second_HxR = columns_R >= short_lengths_Hx1
    texts_HxR = jnp.where(is_second_HxR, long_texts_Hx1, short_texts_Hx1)
    positions_HxR = columns_R - jnp.where(is_second_HxR, short_lengths_Hx1, 0)
    is_token_HxR = positions_HxR < lengths_B[texts_HxR]
    return TextPairs(
        text_indexes_HxR=jnp.where(is_token_HxR, texts_HxR, -1),
        positions_HxR=jnp.where(is_token_HxR, positions_HxR, 0),
        starts_Hx2=jnp.pad(short_lengths_Hx1, ((0, 0), (1, 0))),
        slots_B=jnp.argsort(jnp.concatenate([short_texts_Hx1, long_texts_Hx1], 1).ravel()),
    )
