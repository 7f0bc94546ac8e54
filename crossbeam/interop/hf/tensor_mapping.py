"""Maps each crossbeam weight to its tensors in a Hugging Face checkpoint, for import and export.

crossbeam stacks a weight of all layers, and of all experts, in one array. A checkpoint has a
separate tensor for each.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from crossbeam.interop.hf.family import Family

LAYER_PATH_PREFIX = re.compile(r"^stack/block\d*/")
# The last component of a tensor's name, by that of the weight's path. The default is "weight".
TENSOR_SUFFIXES = {"bias": "bias", "mean": "running_mean", "variance": "running_var"}
# LoRA's adapters, fp8's ranges and a router's balancing bias have no counterpart.
UNMAPPED_LEAF_PREFIXES = ("lora_", "fp8_", "balance")


class ArraySpec(Protocol):
    """An array, or a description of one such as `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DTypeLike: ...


class TensorLayout(NamedTuple):
    """How a checkpoint stores one crossbeam weight.

    Attributes:
        name_template: The tensors' name, with "{}" for the layer and then for the expert, if any.
        is_transposed: Whether a tensor has its output axis first.
        fused_index: The weight's position along the output axis of a fused QKV tensor, or None.
        skipped_rows: The number of rows in the tensor that precede the weight's first row.
        value_offset: The weight minus the stored value.
        first_layer: The layer at index 0 of the weight's first axis.
    """

    name_template: str
    is_transposed: bool
    fused_index: int | None
    skipped_rows: int
    value_offset: int
    first_layer: int

    @property
    def stacked_axis_count(self) -> int:
        """The number of leading axes of the weight that index separate tensors."""
        return self.name_template.count("{}")

    def list_tensor_names(self, weight_shape: Sequence[int]) -> dict[tuple[int, ...], str]:
        """Returns the name of the tensor at each index of the weight's stacked axes."""
        names: dict[tuple[int, ...], str] = {}
        for index in np.ndindex(*weight_shape[: self.stacked_axis_count]):
            numbers = list(index)
            if numbers:
                numbers[0] += self.first_layer
            names[index] = self.name_template.format(*numbers)
        return names

    def get_axis_order(self, rank: int) -> list[int]:
        """Returns the permutation from a weight's unstacked axes to its tensor's axes.

        PyTorch orders a kernel's axes as outputs, inputs, then any spatial axes.
        """
        if self.is_transposed:
            return [rank - 1, rank - 2, *range(rank - 2)]
        return list(range(rank))


def find_tensor_layout(
    path: str, weights: Mapping[str, ArraySpec], family: Family, task: str
) -> TensorLayout | None:
    """Returns how a checkpoint stores the weight at `path`, or None if it has no such tensor.

    Args:
        path: The weight's path, such as "stack/block/query/kernel".
        weights: All of the model's weights, by path.
        family: The checkpoint's family.
        task: The end of the name of transformers' class, such as "CausalLM".
    """
    module, _, leaf_path = LAYER_PATH_PREFIX.sub("", path).partition("/")
    prefix = f"{family.body_prefix}."
    hf_modules = family.modules | family.task_modules.get(task, {})
    first_layer = 0
    if LAYER_PATH_PREFIX.match(path):
        prefix += f"{family.layer_prefix}.{{}}."
        hf_modules = family.layer_modules
        # The axes of an expert's kernel are layers, experts, inputs and outputs.
        if module == "router" or len(weights[path].shape) == 4:
            hf_modules = family.expert_modules
            # The layers with experts follow any dense layers.
            first_layer = _count_layers(weights) - weights[path].shape[0]
    hf_module = hf_modules.get(module)
    if hf_module is None or leaf_path.startswith(UNMAPPED_LEAF_PREFIXES):
        return None

    if not leaf_path:  # The weight is a bare array, not an attribute of a module.
        leaf_path = "scale" if module.endswith("_gain") else "bias"
    *submodules, leaf = leaf_path.split("/")  # ResNet's submodules have transformers' names.
    name = hf_module.removeprefix("^") if hf_module.startswith("^") else prefix + hf_module
    if not module.endswith("_embedding"):  # ViT's embeddings are bare arrays in transformers too.
        name = ".".join([name, *submodules, TENSOR_SUFFIXES.get(leaf, "weight")])
    return TensorLayout(
        name_template=name,
        is_transposed=leaf == "kernel" and family.transposes_kernels,
        fused_index=family.fused_modules.index(module) if module in family.fused_modules else None,
        skipped_rows=family.position_offset if module == "positions" else 0,
        value_offset=family.norm_offset if leaf == "scale" else 0,
        first_layer=first_layer,
    )


def _count_layers(weights: Mapping[str, ArraySpec]) -> int:
    return max(weight.shape[0] for path, weight in weights.items() if LAYER_PATH_PREFIX.match(path))
