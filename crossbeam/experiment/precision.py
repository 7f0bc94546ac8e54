"""Mixed precision: each module's compute dtype, and the loss scale of float16.

Trainable weights are always stored in float32.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.errors import InputError, select_matching_names
from crossbeam.models import weight_paths
from crossbeam.models.roles import RouterParam
from crossbeam.runtime.kernel_selection import KernelOptions

INITIAL_LOSS_SCALE = 2**15
MAX_LOSS_SCALE = 2**30
GROWTH_INTERVAL = 2000  # The number of consecutive finite steps after which the scale doubles.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionConfig(ComponentConfig):
    """The settings of mixed precision."""

    precision: str = from_setting("precision")
    keep_float32: str = from_setting("keep_float32")


def resolve_compute_dtype(config: PrecisionConfig, kernels: KernelOptions) -> jnp.dtype:
    """Returns the dtype of activations on the devices that `kernels` describes.

    Raises:
        InputError: If `precision` is fp8 and the accelerator has no fp8 units.
    """
    if config.precision == "fp8":
        if kernels.platform != "cpu" and "fp8" not in kernels.features:
            raise InputError(
                "precision=fp8 needs a GPU with fp8 units (L4, H100 or later); use bfloat16"
            )
        return jnp.dtype("bfloat16")
    if config.precision != "auto":
        return jnp.dtype(config.precision)
    if kernels.platform == "cpu":
        return jnp.dtype("float32")
    return jnp.dtype("bfloat16" if "bf16" in kernels.features else "float16")


def find_bfloat16_paths(
    frozen_variables: Mapping[str, object], compute_dtype: jnp.dtype, keep_float32: str
) -> set[str]:
    """Returns the paths of the frozen matrices that are used only in bfloat16.

    Storing them in bfloat16 therefore changes no result.

    Args:
        frozen_variables: The variables that LoRA freezes, by path.
        compute_dtype: The run's compute dtype.
        keep_float32: A regular expression for the modules that compute in float32.
    """
    if compute_dtype != jnp.bfloat16:
        return set()
    paths = set()
    for path, variable in frozen_variables.items():
        module_path, _, attribute = path.rpartition("/")
        # Flax's own layers mark their matrices only by these attribute names.
        is_matrix = attribute in ("kernel", "embedding")
        is_matched = bool(keep_float32) and re.search(keep_float32, module_path) is not None
        if is_matrix and not is_matched and not isinstance(variable, RouterParam):
            paths.add(path)
    return paths


def set_compute_dtypes(model: nnx.Module, compute_dtype: jnp.dtype, keep_float32: str) -> None:
    """Sets the `dtype` of each module whose `dtype` is None, in place.

    A Flax layer computes in its `dtype`, but a norm takes its statistics in float32 regardless.

    Args:
        model: The model to change.
        compute_dtype: The run's compute dtype.
        keep_float32: A regular expression for the paths of modules that get float32 instead.

    Raises:
        InputError: If `keep_float32` is not empty and matches no module.
    """
    format_path = weight_paths.create_path_formatter(model)
    modules = {
        format_path(path): module
        for path, module in nnx.iter_modules(model)
        if hasattr(module, "dtype")
    }
    float32_paths = select_matching_names(keep_float32, modules, "keep_float32")
    for path, module in modules.items():
        if path in float32_paths:
            module.dtype = jnp.float32
        elif module.dtype is None:
            module.dtype = compute_dtype


class LossScale(NamedTuple):
    """The dynamic factor on the loss that keeps float16 gradients from underflowing."""

    scale: jax.Array
    good_steps: jax.Array  # Consecutive finite steps since the scale last changed.

    @staticmethod
    def create_initial() -> "LossScale":
        """Returns the loss scale of a new run."""
        return LossScale(jnp.float32(INITIAL_LOSS_SCALE), jnp.int32(0))

    def update_scale(self, is_finite: jax.Array) -> "LossScale":
        """Returns the scale halved after an overflow, or doubled every `GROWTH_INTERVAL` steps."""
        good_steps = jnp.where(is_finite, self.good_steps + 1, 0)
        should_grow = good_steps == GROWTH_INTERVAL
        scale = self.scale * jnp.where(is_finite, jnp.where(should_grow, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(scale, 1, MAX_LOSS_SCALE), jnp.where(should_grow, 0, good_steps))
