"""Array checksums that are computed shard by shard, and are the same on every device layout.

A checksum is the sum, modulo 2**32, of a hash of each element and its index. The shards' sums
therefore add up to the array's, and a change to any one element changes the checksum.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from crossbeam.runtime import prng

# NumPy hashes an array of up to this size in less time than XLA takes to compile a program for it.
MAX_HOST_ELEMENTS = 2**18


def _bitcast_to_uint32[Array: (jax.Array, np.ndarray)](array: Array) -> Array:
    """Returns the bits of each element, zero-extended to 32 or split into 32-bit parts."""
    return array.view(f"uint{8 * min(4, array.itemsize)}").astype(np.uint32)


# On CPU, tree_reduction_rewriter would materialize every element's hash, which is ten times slower.
@functools.partial(jax.jit, compiler_options={"xla_disable_hlo_passes": "tree_reduction_rewriter"})
def _compute_checksum_on_devices(array: jax.Array) -> jax.Array:
    bits = _bitcast_to_uint32(jnp.atleast_1d(array))
    return prng.mix_bits(bits ^ prng.compute_counters(bits.shape)).sum(dtype=jnp.uint32)


def _compute_checksum_on_host(array: jax.Array) -> np.uint32:
    bits = _bitcast_to_uint32(np.array(array).ravel())
    index_hashes = np.arange(bits.size, dtype=np.uint32) * prng.GOLDEN_RATIO
    return prng.mix_bits(bits ^ index_hashes).sum(dtype=np.uint32)


def _compute_checksum(array: jax.Array) -> jax.Array | np.uint32:
    if array.size > MAX_HOST_ELEMENTS or not array.is_fully_replicated:
        return _compute_checksum_on_devices(array)
    return _compute_checksum_on_host(array)


def format_shape_signature(array: jax.Array | jax.ShapeDtypeStruct) -> str:
    """Returns the dtype and the shape of `array`, as in `float32[2, 3]`."""
    return f"{array.dtype}{list(array.shape)}"


class PendingChecksums:
    """Checksums whose computation has been dispatched to the devices.

    It keeps no reference to the arrays, so the next training step can donate their buffers.
    """

    def __init__(self, items: Mapping[str, Mapping[str, jax.Array]]) -> None:
        """Starts a checksum for each array of `items`, which are by item and array name."""
        self._signatures = jax.tree.map(format_shape_signature, items)
        self._checksums = jax.tree.map(_compute_checksum, items)

    def result(self) -> dict[str, dict[str, str]]:
        """Waits for the checksums, and returns them as `CheckpointMetadata.array_checksums`."""
        return jax.tree.map(
            lambda signature, checksum: f"{signature} {int(checksum):08x}",
            self._signatures,
            self._checksums,
        )
