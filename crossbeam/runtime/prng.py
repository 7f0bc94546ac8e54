"""A counter-based random number generator, built on MurmurHash3's finalizer.

Each element's random bits are a hash of its index and a key. The computation is elementwise, so XLA
fuses it into its consumer, and its results are the same on every mesh.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

# An odd number near 2**32 / phi. Multiplying by it spreads consecutive indexes over all 32 bits.
GOLDEN_RATIO = np.uint32(0x9E3779B1)


def mix_bits[Array: (jax.Array, np.ndarray)](x: Array) -> Array:
    """Applies MurmurHash3's finalizer to uint32s.

    It is a bijection in which every input bit affects every output bit.
    """
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def compute_counters(shape: Sequence[int]) -> jax.Array:
    """Returns the flat index of each element of an array of `shape`, times `GOLDEN_RATIO`."""
    indexes = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        indexes = indexes * size + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return indexes * GOLDEN_RATIO


def generate_bits(key_data: jax.Array, counters: jax.Array) -> jax.Array:
    """Returns 32 random bits for each counter. The first axis of `key_data` holds two uint32s."""
    return mix_bits(mix_bits(counters + key_data[0]) ^ key_data[1])


def fold_in(key_data: jax.Array, data: jax.typing.ArrayLike) -> jax.Array:
    """Returns new key data for each element of `data`. The last axis holds a key's two uint32s."""
    key_halves = jnp.moveaxis(key_data, -1, 0)
    counters = jnp.asarray(data, jnp.uint32) * GOLDEN_RATIO * 2
    first_half = generate_bits(key_halves, counters) ^ key_halves[1]
    second_half = generate_bits(key_halves, counters + GOLDEN_RATIO) ^ key_halves[0]
    return jnp.stack([first_half, second_half], -1)


def _generate_random_bits(key_data: jax.Array, bit_width: int, shape: Sequence[int]) -> jax.Array:
    if bit_width == 64:
        return generate_bits(key_data, compute_counters((*shape, 2))).view(jnp.uint64)[..., 0]
    return generate_bits(key_data, compute_counters(shape)).astype(f"uint{bit_width}")


# The PRNG implementation for initial weights. On a CPU, JAX's default takes a tenth of a second to
# compile for each weight.
MURMUR_PRNG = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jnp.full(2, seed, jnp.uint32),
    split=lambda key_data, shape: fold_in(~key_data, compute_counters(shape)),
    random_bits=_generate_random_bits,
    fold_in=fold_in,
    name="murmur",
)
