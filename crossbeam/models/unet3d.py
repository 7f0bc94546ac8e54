"""MLPerf's 3D UNet. A batch of volumes has the shape batch x three spatial axes x channels."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from crossbeam.models.convolution import Convolution, InstanceNorm

WINDOW = (3, 3, 3)


class ConvBlock(nnx.Module):
    """Two convolutions, each followed by instance norm and ReLU. The first has the `stride`."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = Convolution(in_channels, out_channels, WINDOW, stride, rngs)
        self.second = Convolution(out_channels, out_channels, WINDOW, 1, rngs)
        self.first_norm = InstanceNorm(out_channels)
        self.second_norm = InstanceNorm(out_channels)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.nn.relu(self.first_norm(self.first(x)))
        return jax.nn.relu(self.second_norm(self.second(x)))


class UpsampleBlock(nnx.Module):
    """Doubles the resolution, appends the skip connection's channels, and applies a `ConvBlock`."""

    def __init__(self, in_channels: int, out_channels: int, rngs: nnx.Rngs) -> None:
        # A transposed convolution of size and stride 2 is a linear map from a voxel to eight.
        self.spread = nnx.Linear(in_channels, 8 * out_channels, use_bias=False, rngs=rngs)
        self.block = ConvBlock(2 * out_channels, out_channels, 1, rngs)

    def __call__(self, x: jax.Array, skip: jax.Array) -> jax.Array:
        subvoxels = self.spread(x).reshape(*x.shape[:4], 2, 2, 2 * skip.shape[-1])
        x = subvoxels.transpose(0, 1, 4, 2, 5, 3, 6).reshape(skip.shape)
        return self.block(jnp.concatenate([x, skip], -1))


class UNet3D(nnx.Module):
    """Segments volumes.

    Args:
        in_channels: The number of channels of a volume.
        channels: The width of each level, from the highest resolution to the lowest.
        class_count: The number of classes, including the background.
        rngs: The constructor's random streams.
    """

    def __init__(
        self, in_channels: int, channels: Sequence[int], class_count: int, rngs: nnx.Rngs
    ) -> None:
        levels = list(itertools.pairwise(channels))
        self.top = ConvBlock(in_channels, channels[0], 1, rngs)
        self.down = nnx.List([ConvBlock(fine, coarse, 2, rngs) for fine, coarse in levels])
        self.up = nnx.List([UpsampleBlock(coarse, fine, rngs) for fine, coarse in reversed(levels)])
        self.classifier = nnx.Linear(channels[0], class_count, rngs=rngs)

    def __call__(self, volumes: jax.Array) -> jax.Array:
        """Returns each voxel's class logits, in float32."""
        x = self.top(volumes)
        skips = []
        for down_block in self.down:
            skips.append(x)
            x = down_block(x)
        for up_block in self.up:
            x = up_block(x, skips.pop())
        return self.classifier(x).astype(jnp.float32)
