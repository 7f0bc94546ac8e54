"""ResNet v1.5. Its attributes have the names that they have in Hugging Face's transformers."""

import jax
import jax.numpy as jnp
from flax import nnx

from crossbeam.config import Model
from crossbeam.models.convolution import BatchNorm, Convolution, max_pool
from crossbeam.models.options import ConfigurableModule


class ConvNorm(nnx.Module):
    """A square convolution, followed by BatchNorm."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        window = (kernel_size, kernel_size)
        self.convolution = Convolution(in_channels, out_channels, window, stride, rngs)
        self.normalization = BatchNorm(out_channels)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.normalization(self.convolution(x))


class ResidualBlock(nnx.Module):
    """A "basic" block of two convolutions, or a "bottleneck" block of three."""

    def __init__(
        self, block_type: str, in_channels: int, out_channels: int, stride: int, rngs: nnx.Rngs
    ) -> None:
        if block_type == "basic":
            layers = [
                ConvNorm(in_channels, out_channels, 3, stride, rngs),
                ConvNorm(out_channels, out_channels, 3, 1, rngs),
            ]
        else:
            bottleneck_channels = max(1, out_channels // 4)
            layers = [
                ConvNorm(in_channels, bottleneck_channels, 1, 1, rngs),
                ConvNorm(bottleneck_channels, bottleneck_channels, 3, stride, rngs),
                ConvNorm(bottleneck_channels, out_channels, 1, 1, rngs),
            ]
        self.layer = nnx.List(layers)
        self.shortcut: ConvNorm | None = nnx.data(None)
        if in_channels != out_channels or stride != 1:
            self.shortcut = ConvNorm(in_channels, out_channels, 1, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.layer[0](x)
        for layer in self.layer[1:]:
            y = layer(jax.nn.relu(y))
        residual = x if self.shortcut is None else self.shortcut(x)
        return jax.nn.relu(y + residual)


class ResNet(ConfigurableModule):
    """Classifies RGB images. `model.depths` and `model.channels` describe its stages."""

    def __init__(self, config: Model, class_count: int, rngs: nnx.Rngs) -> None:
        self.deterministic = False  # The workload's loss reads this to tell whether it is training.
        self.stem = ConvNorm(3, config.width, kernel_size=7, stride=2, rngs=rngs)
        in_channels = config.width
        stages: list[nnx.Dict] = []
        for depth, channels in zip(config.depths, config.channels, strict=True):
            stride = 2 if stages else 1
            blocks = [ResidualBlock(config.block, in_channels, channels, stride, rngs)]
            for _ in range(depth - 1):
                blocks.append(ResidualBlock(config.block, channels, channels, 1, rngs))
            stages.append(nnx.Dict(layers=nnx.List(blocks)))
            in_channels = channels
        self.encoder = nnx.Dict(stages=nnx.List(stages))
        self.classifier = nnx.Linear(
            in_channels, class_count, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, pixels_BxYxXx3: jax.Array) -> jax.Array:
        """Returns each image's class logits, in float32."""
        x = self.stem(pixels_BxYxXx3)
        x = jax.nn.relu(max_pool(x, options=self.model_options.kernels))
        for stage in self.encoder["stages"]:
            for block in stage["layers"]:
                x = block(x)
        pooled = x.astype(jnp.float32).mean((1, 2))
        return self.classifier(pooled).astype(jnp.float32)
