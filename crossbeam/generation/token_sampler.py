"""Samples the next token from logits. Array names end in their shape: B batch, V vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PROBABILITY_BIT_COUNT = 30  # The two highest bits of a float32 in [0, 1] are zero.


class TokenSampler(NamedTuple):
    """The sampling arguments of one decode step, as a pytree. None disables a filter.

    A row's noise depends only on its seed and its position, and not on its batch.
    """

    seeds_B: np.ndarray
    positions_B: np.ndarray
    temperature: float
    top_p: float | None = None
    is_allowed_BxV: np.ndarray | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    is_seen_BxV: np.ndarray | None = None  # The tokens to which the repetition penalty applies.

    def sample_tokens(self, logits_BxV: jax.Array, top_k: int) -> jax.Array:
        """Returns a token for each row. With `top_k=1` it is the likeliest allowed one.

        As in transformers, the order is repetition penalty, temperature, top-k, top-p, min-p.
        """
        if self.is_seen_BxV is not None:
            penalty = self.repetition_penalty
            penalized_BxV = jnp.where(logits_BxV < 0, logits_BxV * penalty, logits_BxV / penalty)
            logits_BxV = jnp.where(self.is_seen_BxV, penalized_BxV, logits_BxV)
        if self.is_allowed_BxV is not None:
            logits_BxV = jnp.where(self.is_allowed_BxV, logits_BxV, -jnp.inf)
        if top_k == 1:
            return logits_BxV.argmax(-1)
        logits_BxV /= self.temperature
        if top_k < logits_BxV.shape[1]:
            top_logits, _ = jax.lax.top_k(logits_BxV, top_k)
            logits_BxV = jnp.where(logits_BxV < top_logits[:, -1:], -jnp.inf, logits_BxV)
        if self.top_p is not None:
            is_top_BxV = compute_top_p_mask(jax.nn.softmax(logits_BxV), self.top_p)
            logits_BxV = jnp.where(is_top_BxV, logits_BxV, -jnp.inf)
        if self.min_p is not None:
            threshold_Bx1 = logits_BxV.max(-1, keepdims=True) + jnp.log(self.min_p)
            logits_BxV = jnp.where(logits_BxV < threshold_Bx1, -jnp.inf, logits_BxV)

        def sample_gumbel_noise(seed: jax.Array, position: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.key(seed), position)
            return jax.random.gumbel(key, logits_BxV.shape[1:])

        noise_BxV = jax.vmap(sample_gumbel_noise)(self.seeds_B, self.positions_B)  # type: ignore[arg-type]
        return (logits_BxV + noise_BxV).argmax(-1)


def compute_top_p_mask(probs_BxV: jax.Array, top_p: jax.Array | float) -> jax.Array:
    """Returns a mask of the fewest tokens whose probabilities sum to at least `top_p`.

    Positive floats are ordered as their bit patterns are, so the threshold is found by a binary
    search over its bits, with no sort.
    """
    bits_BxV = probs_BxV.view(jnp.int32)

    def decide_bit(iteration: jax.Array, threshold_Bx1: jax.Array) -> jax.Array:
        candidate_Bx1 = threshold_Bx1 | (1 << (PROBABILITY_BIT_COUNT - 1 - iteration))
        mass_Bx1 = jnp.where(bits_BxV >= candidate_Bx1, probs_BxV, 0).sum(-1, keepdims=True)
        return jnp.where(mass_Bx1 >= top_p, candidate_Bx1, threshold_Bx1)

    zeros_Bx1 = jnp.zeros_like(bits_BxV[:, :1])
    return bits_BxV >= jax.lax.fori_loop(0, PROBABILITY_BIT_COUNT, decide_bit, zeros_Bx1)
