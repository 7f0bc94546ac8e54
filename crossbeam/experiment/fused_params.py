"""Packs the kernels of linear layers once a step, in the form that every microbatch uses.

Packing casts each kernel to the compute dtype, concatenates the kernels that share a matmul, and
splits stacked kernels by layer. The model still receives one array for each path, as slices and
stacks of the packed arrays, which XLA cancels against the model's own concatenations and slices.
Each matmul then reads its weight directly, and accumulates its gradient in place.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from crossbeam.models import weight_paths
from crossbeam.models.layers import FusableModule, Linear
from crossbeam.runtime.mesh_layout import Axes, constrain_sharding
from crossbeam.storage.train_state import Arrays

KernelGroup = tuple[str, ...]  # The paths of kernels that are concatenated along their last axis.
# A key is a path, or a group's paths joined by `SEPARATOR`. A list has an array for each layer.
PackedParams = dict[str, jax.Array | list[jax.Array]]
SEPARATOR = "+"


def find_kernel_groups(model: nnx.Module, compute_dtype: jnp.dtype) -> Iterator[KernelGroup]:
    """Yields the kernel of each built-in `Linear` in `compute_dtype`, grouped by shared matmul."""
    format_path = weight_paths.create_path_formatter(model)
    for path, module in nnx.iter_modules(model):
        # A kernel is None if it is tied to another, or stored by another kind of layer.
        names = [
            name
            for name, child in vars(module).items()
            if type(child) is Linear and child.dtype == compute_dtype and child.kernel is not None
        ]
        fused_names = module.fused_names if isinstance(module, FusableModule) else ()
        if fused_names and set(fused_names) <= set(names):
            groups = [fused_names, *((name,) for name in names if name not in fused_names)]
        else:
            groups = [(name,) for name in names]
        for group in groups:
            yield tuple(format_path((*path, name, "kernel")) for name in group)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedParams:
    """Converts between weights by path and their packed form.

    Attributes:
        groups: The kernels to pack. Other weights pass through unchanged.
        weight_specs: The shape of each weight.
        axes: The logical axis names of each weight.
        compute_dtype: The dtype of the packed kernels.
        splits_layers: Whether stacked kernels are split by layer, which suits unrolled layers.
    """

    groups: Sequence[KernelGroup]
    weight_specs: Mapping[str, jax.ShapeDtypeStruct]
    axes: Mapping[str, Axes]
    compute_dtype: jnp.dtype
    splits_layers: bool

    def pack(self, weights: Mapping[str, jax.Array]) -> PackedParams:
        """Returns `weights` with each group that they hold completely in packed form."""
        remaining_weights = dict(weights)
        packed_groups: PackedParams = {}
        for group in self.groups:
            if not all(path in weights for path in group):
                continue
            kernels = [remaining_weights.pop(path).astype(self.compute_dtype) for path in group]
            fused_kernel = jnp.concatenate(kernels, -1)
            if self.splits_layers and self.axes[group[0]][0] == "layers":
                packed_groups[SEPARATOR.join(group)] = list(jnp.unstack(fused_kernel))
            else:
                packed_groups[SEPARATOR.join(group)] = fused_kernel
        return {**remaining_weights, **packed_groups}

    def unpack(self, packed: Mapping[str, jax.Array | list[jax.Array]]) -> Arrays:
        """Returns an array for each path. It inverts `pack` for gradients too, which is linear."""
        weights: Arrays = {}
        for key, value in packed.items():
            group = [key] if key in self.weight_specs else key.split(SEPARATOR)
            widths = [self.weight_specs[path].shape[-1] for path in group[:-1]]
            offsets = np.cumsum(widths, dtype=int)
            if isinstance(value, list):
                kernels_by_layer = [jnp.split(layer, offsets, -1) for layer in value]
                arrays = [jnp.stack(rows) for rows in zip(*kernels_by_layer, strict=True)]
            elif widths:
                arrays = jnp.split(value, offsets, -1)
            else:
                arrays = [value]
            weights.update(zip(group, arrays, strict=True))
        return weights

    def constrain(self, packed: Mapping[str, jax.Array | list[jax.Array]]) -> PackedParams:
        """Returns `packed` with each array constrained to the sharding of its weight."""
        constrained: PackedParams = {}
        for key, value in packed.items():
            first_path = key if key in self.axes else key.partition(SEPARATOR)[0]
            axes = self.axes.get(first_path, ())
            if isinstance(value, list):
                constrained[key] = [constrain_sharding(layer, *axes[1:]) for layer in value]
            else:
                constrained[key] = constrain_sharding(value, *axes)
        return constrained
