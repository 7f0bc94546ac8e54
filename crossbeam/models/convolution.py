"""Convolutions, pooling and their normalization layers, in two or three dimensions.

Arrays are channels-last: (batch, [depth,] height, width, channels). A convolution kernel has the
shape (*window, input channels, output channels). Windows have odd sizes, and inputs are zero-padded
so that the output size is the input size divided by the stride, rounded up.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from crossbeam.models.options import ConfigurableModule
from crossbeam.runtime.kernel_selection import KernelOptions
from crossbeam.runtime.mesh_layout import constrain_sharding

NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.9
# A 3D convolution with fewer input channels than this is fastest on a CPU as a single matmul.
MIN_CHANNELS_FOR_2D_CONVOLUTIONS = 8


class Convolution(ConfigurableModule):
    """A 2D or 3D convolution. It has no bias, since a normalization layer follows it.

    Attributes:
        dtype: The compute dtype, which the run's precision sets. None means float32.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: tuple[int, ...],
        stride: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride = stride
        self.dtype: DTypeLike | None = None
        initialize = nnx.initializers.variance_scaling(1, "fan_in", "normal")
        self.kernel = nnx.Param(initialize(rngs.params(), (*window, in_channels, out_channels)))

    def __call__(self, x: jax.Array) -> jax.Array:
        dtype = self.dtype or jnp.float32
        convolve = _select_convolution(self.model_options.kernels.platform, is_3d=x.ndim == 5)
        y = convolve(x.astype(dtype), self.kernel[...].astype(dtype), self.stride)
        return constrain_sharding(y, "batch")


class InstanceNorm(nnx.Module):
    """Normalizes each channel of each example over the spatial axes.

    Flax's normalization layers would round their statistics to the compute dtype.
    """

    def __init__(self, channels: int) -> None:
        self.scale = nnx.Param(jnp.ones(channels))
        self.bias = nnx.Param(jnp.zeros(channels))

    def __call__(self, x: jax.Array) -> jax.Array:
        mean, variance = self.compute_statistics(x.astype(jnp.float32))
        factor = self.scale[...] * jax.lax.rsqrt(variance + NORM_EPSILON)
        return ((x - mean) * factor + self.bias[...]).astype(x.dtype)

    def compute_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the mean and the variance by which to normalize `x`."""
        return _compute_moments(x, tuple(range(1, x.ndim - 1)))


class BatchNorm(InstanceNorm):
    """Normalizes each channel over the spatial axes and the rows of all devices.

    The step is one program on the global batch, so the statistics need no explicit collective.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.mean = nnx.BatchStat(jnp.zeros(channels))
        self.variance = nnx.BatchStat(jnp.ones(channels))
        self.use_running_average = False  # `nnx.Module.eval` sets this.

    def compute_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the running statistics in evaluation, and those of `x` in training.

        In training it also updates the running statistics.
        """
        if self.use_running_average:
            return self.mean[...], self.variance[...]
        mean, variance = _compute_moments(x, tuple(range(x.ndim - 1)))
        sample_count = x.size // x.shape[-1]
        unbiased_variance = variance * (sample_count / max(1, sample_count - 1))
        _update_running_average(self.mean, mean)
        _update_running_average(self.variance, unbiased_variance)
        return mean, variance


def max_pool(x: jax.Array, *, options: KernelOptions) -> jax.Array:
    """Returns the maximum of each 3 x 3 window of the images `x`, with stride 2 and padding 1."""
    if options.platform in ("tpu", "stablehlo"):
        return nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    # The gradient of XLA's pooling takes eight times as long on a CPU, and needs a sort on a
    # deterministic GPU. jax2onnx drops its padding.
    for axis in 1, 2:
        slices = _slice_window_offsets(x, axis, window_size=3, stride=2, padding_value=-jnp.inf)
        x = functools.reduce(lambda a, b: jnp.where(a >= b, a, b), slices)
    return x


def convolve_native(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves with XLA's convolution operation."""
    spatial_axes = "DHW" if x.ndim == 5 else "HW"
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[stride] * len(spatial_axes),
        padding=[(size // 2, size // 2) for size in kernel.shape[:-2]],
        dimension_numbers=(f"N{spatial_axes}C", f"{spatial_axes}IO", f"N{spatial_axes}C"),
    )


def convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves on a CPU, where `convolve_native` is fast only for 2D windows above 1 x 1."""
    if x.ndim == 5:
        return _convolve_3d_as_2d(x, kernel, stride)
    if len(kernel) == 1:
        return _convolve_as_matmul(x, kernel, stride)
    return convolve_native(x, kernel, stride)


def _select_convolution(
    platform: str, is_3d: bool
) -> Callable[[jax.Array, jax.Array, int], jax.Array]:
    if platform == "cpu":
        return convolve_on_cpu
    if platform == "onnx" and is_3d:  # jax2onnx has no 3D convolution.
        return _convolve_3d_as_2d
    return convolve_native


def _slice_window_offsets(
    x: jax.Array, axis: int, window_size: int, stride: int = 1, padding_value: float = 0
) -> list[jax.Array]:
    """Returns the elements at each offset of a window that slides along `axis`."""
    paddings = [(0, 0)] * x.ndim
    paddings[axis] = (window_size // 2, window_size // 2)
    padded = jnp.pad(x, paddings, constant_values=padding_value)
    return [
        jax.lax.slice_in_dim(padded, offset, offset + x.shape[axis], stride, axis)
        for offset in range(window_size)
    ]


def _convolve_as_matmul(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Concatenates each window's elements as channels (im2col), and multiplies by the kernel."""
    for axis in reversed(range(x.ndim - 2)):
        x = jnp.concatenate(_slice_window_offsets(x, axis + 1, kernel.shape[axis], stride), -1)
    y = x.reshape(-1, x.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _convolve_depth_slices(x: jax.Array, kernel_2d: jax.Array, stride: int) -> jax.Array:
    """Applies a 2D convolution to each depth slice of the volumes `x`."""
    y = convolve_native(x.reshape(-1, *x.shape[2:]), kernel_2d, stride)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _convolve_3d_as_2d(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Computes a 3D convolution by folding the window's depth into the input or output channels."""
    depth, height, width, in_channels, out_channels = kernel.shape
    if in_channels < MIN_CHANNELS_FOR_2D_CONVOLUTIONS:
        return _convolve_as_matmul(x, kernel, stride)
    if stride > 1:
        kernel_2d = jnp.moveaxis(kernel, 0, 2).reshape(height, width, -1, out_channels)
        stacked_x = jnp.concatenate(_slice_window_offsets(x, 1, depth, stride), -1)
        return _convolve_depth_slices(stacked_x, kernel_2d, stride)
    kernel_2d = jnp.moveaxis(kernel, 0, 3).reshape(height, width, in_channels, -1)
    partial_outputs = jnp.split(_convolve_depth_slices(x, kernel_2d, 1), depth, -1)
    shifted_outputs = (
        _slice_window_offsets(y, 1, depth)[offset] for offset, y in enumerate(partial_outputs)
    )
    return functools.reduce(jnp.add, shifted_outputs)


def _compute_moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns the mean and the biased variance of `x` over `axes`, which keep size 1."""
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.maximum(0, jnp.square(x).mean(axes, keepdims=True) - jnp.square(mean))


def _update_running_average(average: nnx.BatchStat, value: jax.Array) -> None:
    decayed = BATCH_NORM_MOMENTUM * average[...]
    average[...] = decayed + (1 - BATCH_NORM_MOMENTUM) * jax.lax.stop_gradient(value.ravel())
