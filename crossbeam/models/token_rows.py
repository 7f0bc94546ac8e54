"""Trainable updates to a few rows of a frozen embedding table.

Array names end in their shape: B batch, L length, W width, V vocabulary, K updated rows.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from crossbeam.models.kernels.cross_entropy import TokenScores, apply_softcap
from crossbeam.models.roles import LoraEmbeddingParam

# The attribute in which a table holds its updates. Readers of checkpoints, which see no variable
# types, recognize LoRA's weights by the prefix.
ATTRIBUTE = "lora_rows"


class RowUpdate(nnx.Module):
    """A trainable offset to the rows `token_ids` of a table. It starts at zero."""

    def __init__(self, token_ids: Sequence[int], width: int) -> None:
        self.token_ids = tuple(token_ids)
        zeros_KxW = jnp.zeros((len(token_ids), width))
        self.embedding = LoraEmbeddingParam(zeros_KxW, axes=(None, "embed"))

    def match_tokens(self, tokens_BxL: jax.Array) -> jax.Array:
        """Returns a BxLxK array that is true where a token equals the ID of an updated row."""
        return tokens_BxL[..., None] == np.array(self.token_ids, np.int32)

    def look_up_tokens(self, tokens_BxL: jax.Array) -> jax.Array:
        """Returns each token's update, which is zero for a token that has none."""
        return self.match_tokens(tokens_BxL).astype(jnp.float32) @ self.embedding[...]


def get_updates(table: nnx.Module) -> Sequence[RowUpdate]:
    """Returns the updates of the module that holds an embedding table."""
    return list(getattr(table, ATTRIBUTE, ()))


def apply_updates(table_VxW: jax.Array, updates: Sequence[RowUpdate]) -> jax.Array:
    """Returns the table with the updates added."""
    for update in updates:
        rows_KxW = update.embedding[...].astype(table_VxW.dtype)
        table_VxW = table_VxW.at[np.array(update.token_ids, np.int32)].add(rows_KxW)
    return table_VxW


def attach_gradients(
    scores: TokenScores,
    x_BxLxW: jax.Array,
    table_VxW: jax.Array,
    targets_BxL: jax.Array,
    updates: Sequence[RowUpdate],
    softcap: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns the losses and log Z of `scores`, now differentiable with respect to `updates`.

    They were computed from `table_VxW`, which includes the updates but passes no gradient, because
    a gradient for all V rows would cost as much as the logits do. With respect to one logit, the
    derivative of log Z is that token's probability. That of the loss is 1 lower for the target.
    """
    losses_BxL = scores.loss
    log_z_BxL = scores.log_z
    x_BxLxW = jax.lax.stop_gradient(x_BxLxW).astype(jnp.float32)
    for update in updates:
        change_KxW = update.embedding[...] - jax.lax.stop_gradient(update.embedding[...])
        rows_KxW = table_VxW[np.array(update.token_ids, np.int32)].astype(jnp.float32) + change_KxW
        logits_BxLxK = apply_softcap(x_BxLxW @ rows_KxW.T, softcap)
        log_probabilities = jax.lax.stop_gradient(logits_BxLxK - log_z_BxL[..., None])
        # Rounding can put a logit above log Z, and log Z is 0 for padding.
        probabilities_BxLxK = jnp.exp(jnp.minimum(log_probabilities, 0))
        zeros_BxLxK = logits_BxLxK - jax.lax.stop_gradient(logits_BxLxK)
        zeros_BxLxK = jnp.where(targets_BxL[..., None] >= 0, zeros_BxLxK, 0)
        log_z_change_BxL = (probabilities_BxLxK * zeros_BxLxK).sum(-1)
        target_change_BxL = jnp.where(update.match_tokens(targets_BxL), zeros_BxLxK, 0).sum(-1)
        losses_BxL += log_z_change_BxL - target_change_BxL
        log_z_BxL += log_z_change_BxL
    return losses_BxL, log_z_BxL
