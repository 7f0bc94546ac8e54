"""The vision transformer (ViT).

Array names end in their shape: B batch, Y and X pixels, L tokens, W width.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from crossbeam.config import Model
from crossbeam.models import layers
from crossbeam.models.kernels.masks import Mask
from crossbeam.models.layers import SMALL_NORMAL_INIT
from crossbeam.models.roles import EmbeddingParam
from crossbeam.models.transformer.stack import Stack
from crossbeam.runtime.mesh_layout import constrain_sharding

CHANNEL_COUNT = 3


class PatchEmbedding(nnx.Module):
    """Embeds each square patch: a convolution whose stride is its size, computed as one matmul."""

    def __init__(self, patch_size: int, width: int, rngs: nnx.Rngs) -> None:
        self.dtype: DTypeLike | None = None
        kernel_shape = (patch_size, patch_size, CHANNEL_COUNT, width)
        self.kernel = nnx.Param(SMALL_NORMAL_INIT(rngs.params(), kernel_shape))
        self.bias = nnx.Param(jnp.zeros(width))

    def __call__(self, pixels_BxYxXx3: jax.Array) -> jax.Array:
        """Returns a vector for each patch in row-major order, B x L x W."""
        batch_size, image_size = pixels_BxYxXx3.shape[:2]
        patch_size, _, _, width = self.kernel.shape
        grid_size = image_size // patch_size
        dtype = self.dtype or jnp.float32
        grid_shape = (batch_size, grid_size, patch_size, grid_size, patch_size * CHANNEL_COUNT)
        patches = pixels_BxYxXx3.astype(dtype).reshape(grid_shape).swapaxes(2, 3)
        rows = patches.reshape(batch_size * grid_size**2, patch_size**2 * CHANNEL_COUNT)
        embeddings = rows @ self.kernel[...].reshape(-1, width).astype(dtype)
        return embeddings.reshape(batch_size, grid_size**2, width) + self.bias[...]


class ViT(nnx.Module):
    """Classifies square RGB images of side `image_size`, from the features of a class token."""

    def __init__(self, config: Model, image_size: int, class_count: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.dtype: DTypeLike | None = None  # The residual stream's dtype.
        self.deterministic = False  # The workload's loss reads this to tell whether it is training.
        width = config.width
        length = (image_size // config.patch) ** 2 + 1
        self.patches = PatchEmbedding(config.patch, width, rngs)
        self.class_embedding = EmbeddingParam(SMALL_NORMAL_INIT(rngs.params(), (1, 1, width)))
        self.position_embedding = EmbeddingParam(
            SMALL_NORMAL_INIT(rngs.params(), (1, length, width))
        )
        self.stack = Stack(config, rngs)
        self.norm = layers.make_norm(config, rngs)
        self.classifier = nnx.Linear(
            width, class_count, kernel_init=nnx.initializers.zeros, rngs=rngs
        )
        self.keys = layers.DropoutRngs(config, rngs)

    def __call__(self, pixels_BxYxXx3: jax.Array) -> jax.Array:
        """Returns each image's class logits, in float32."""
        x_BxLxW = self.patches(pixels_BxYxXx3)
        class_shape = (x_BxLxW.shape[0], 1, self.config.width)
        class_token_Bx1xW = jnp.broadcast_to(self.class_embedding[...], class_shape)
        x_BxLxW = jnp.concatenate([class_token_Bx1xW, x_BxLxW], 1) + self.position_embedding[...]
        x_BxLxW = layers.apply_dropout(x_BxLxW, self.config.dropout, self.keys())
        x_BxLxW = x_BxLxW.astype(self.dtype or jnp.float32)
        x_BxLxW = constrain_sharding(x_BxLxW, "batch", None, "embed")
        x_BxLxW = self.stack(x_BxLxW, self.keys(), Mask(causal=False))
        return self.classifier(self.norm(x_BxLxW[:, 0])).astype(jnp.float32)
