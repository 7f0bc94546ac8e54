"""Rotary position embeddings (RoPE).

Array names end in their shape: B batch, L length, H heads, D head width.
"""

import jax
import jax.numpy as jnp
import numpy as np


def apply_rope(
    x_BxLxHxD: jax.Array, positions_BxL: jax.Array, base: float, scaling: tuple[float, ...] = ()
) -> jax.Array:
    """Returns queries or keys, rotated by angles in proportion to their positions.

    Feature i is paired with feature i + D / 2, as in Hugging Face's Llama.

    Args:
        x_BxLxHxD: The queries or keys.
        positions_BxL: Each token's position.
        base: RoPE's theta.
        scaling: The value of `model.rope_scaling`.
    """
    frequencies = _compute_frequencies(x_BxLxHxD.shape[-1] // 2, base, scaling).astype(np.float32)
    angles = positions_BxL[:, :, None, None] * frequencies
    # Without the barrier, XLA recomputes the sines for every row and head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    real, imaginary = jnp.split(x_BxLxHxD, 2, axis=-1)
    rotated = jnp.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1)
    return rotated.astype(x_BxLxHxD.dtype)


def _compute_frequencies(count: int, base: float, scaling: tuple[float, ...]) -> np.ndarray:
    """Returns `count` frequencies, in radians per position.

    A single scaling factor divides all of them. Llama 3's scaling divides only those that complete
    few rotations within the original context, and interpolates between its two thresholds.
    """
    frequencies = base ** -(np.arange(count) / count)
    if not scaling:
        return frequencies
    if len(scaling) == 1:
        return frequencies / scaling[0]
    factor, low_threshold, high_threshold, original_context = scaling
    rotation_counts = original_context * frequencies / (2 * np.pi)
    scales = np.interp(rotation_counts, [low_threshold, high_threshold], [1 / factor, 1])
    return frequencies * scales
