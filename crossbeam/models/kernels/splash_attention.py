"""Adapts JAX's splash attention kernel for TPUs to crossbeam's masks and array layout.

Array names end in their shape: B batch, L length, H heads, K key heads, D head width, N blocks.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from crossbeam.models.kernels.masks import Mask

LENGTH_MULTIPLE = 128  # The kernel's smallest block.
MAX_BLOCK_SIZE = 512
PADDING_SEGMENT_ID = -2

# JAX's `SplashAttentionKernel` and `MaskInfo`, which it does not export.
type SplashKernel = Any
type MaskInfo = Any


def attend(
    q_BxLxHxD: jax.Array,
    k_BxLxKxD: jax.Array,
    v_BxLxKxD: jax.Array,
    mask: Mask,
    *,
    softcap: float,
    residual_name: str,
    interpret: bool,
) -> jax.Array:
    """Returns attention's output as B x L x H x D. Any length is padded to a multiple of the block.

    Args:
        q_BxLxHxD: The queries, not yet scaled.
        k_BxLxKxD: The keys.
        v_BxLxKxD: The values.
        mask: Which keys each query attends to.
        softcap: The soft cap of the scores, or 0 for none.
        residual_name: The `checkpoint_name` under which a remat policy can save the results.
        interpret: Whether to run the kernel with JAX operations, as on a CPU.
    """
    batch_size, length, head_count, head_width = q_BxLxHxD.shape
    padding = -length % LENGTH_MULTIPLE
    block_size = math.gcd(length + padding, MAX_BLOCK_SIZE)
    block_sizes: list[Any] = [block_size] * 8  # For the forward and both backward kernels.
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([_create_static_mask(mask, length + padding)] * head_count),
        block_sizes=splash.BlockSizes(*block_sizes),
        attn_logits_soft_cap=softcap or None,
        residual_checkpoint_name=residual_name,
        interpret=interpret,
    )
    segment_ids = _create_segment_ids(mask, batch_size, length, padding)
    q_BxHxLxD, k_BxKxLxD, v_BxKxLxD = (
        jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2)
        for x in (q_BxLxHxD * head_width**-0.5, k_BxLxKxD, v_BxLxKxD)
    )

    def attend_row(
        q: jax.Array, k: jax.Array, v: jax.Array, row_ids: splash.SegmentIds | None
    ) -> jax.Array:
        row_kernel = kernel
        if row_ids is not None and mask.kind == "packed":
            row_kernel = _skip_cross_segment_blocks(kernel, row_ids.q, block_size)
        return row_kernel(q, k, v, row_ids)

    output_BxHxLxD = jax.vmap(attend_row)(q_BxHxLxD, k_BxKxLxD, v_BxKxLxD, segment_ids)
    return output_BxHxLxD.swapaxes(1, 2)[:, :length]


def _create_static_mask(mask: Mask, length: int) -> splash.Mask:
    """Returns the part of `mask` that is the same in every row: its causality and its window."""
    shape = (length, length)
    if mask.window:
        right_window = 0 if mask.causal else mask.window - 1
        return splash.LocalMask(shape, (mask.window - 1, right_window), 0)
    return splash.CausalMask(shape) if mask.causal else splash.FullMask(shape)


def _create_segment_ids(
    mask: Mask, batch_size: int, length: int, padding: int
) -> splash.SegmentIds | None:
    """Returns IDs that hide other segments and padding, or None if the static mask does that."""
    if mask.segments_BxL is not None:
        key_ids_BxL = mask.segments_BxL.astype(jnp.int32)
    elif padding and not mask.causal:
        key_ids_BxL = jnp.ones((batch_size, length), jnp.int32)
    else:
        return None
    query_ids_BxL = key_ids_BxL if mask.kind == "packed" else jnp.ones_like(key_ids_BxL)

    def pad_ids(ids_BxL: jax.Array) -> jax.Array:
        return jnp.pad(ids_BxL, ((0, 0), (0, padding)), constant_values=PADDING_SEGMENT_ID)

    return splash.SegmentIds(pad_ids(query_ids_BxL), pad_ids(key_ids_BxL))


def _skip_cross_segment_blocks(
    kernel: SplashKernel, segment_ids_L: jax.Array, block_size: int
) -> SplashKernel:
    """Returns a copy of `kernel` that skips each block whose queries and keys share no segment."""
    is_segment_start_L = segment_ids_L != jnp.roll(segment_ids_L, 1)
    segment_indexes = jnp.cumsum(is_segment_start_L).reshape(-1, block_size)
    first_segment_N = segment_indexes[:, 0]
    last_segment_N = segment_indexes[:, -1]

    def prune_blocks(info: MaskInfo, outer_axis: int) -> MaskInfo:
        # A program writes one block along `outer_axis`, and reads those that `data_next` lists.
        outer_blocks = jax.lax.broadcasted_iota(jnp.int32, info.block_mask.shape, outer_axis)
        inner_blocks = info.data_next.astype(jnp.int32)
        overlaps = first_segment_N[outer_blocks] <= last_segment_N[inner_blocks]
        overlaps &= first_segment_N[inner_blocks] <= last_segment_N[outer_blocks]
        return info._replace(block_mask=jnp.where(overlaps, info.block_mask, 0))

    return type(kernel)(
        prune_blocks(kernel.fwd_mask_info, outer_axis=1),
        prune_blocks(kernel.dq_mask_info, outer_axis=1),
        prune_blocks(kernel.dkv_mask_info, outer_axis=2),
        **kernel.kwargs,
    )
