"""Writes a model's weights as Hugging Face's safetensors files, one shard in memory at a time.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from crossbeam.errors import InputError
from crossbeam.interop.hf.checkpoint import INDEX_FILE, SINGLE_FILE
from crossbeam.interop.hf.family import Family
from crossbeam.interop.hf.tensor_mapping import TensorLayout, find_tensor_layout
from crossbeam.models import token_rows

MAX_SHARD_BYTES = 2**31

type Weights = Mapping[str, jax.Array | np.ndarray]  # By path.
# Under LoRA, the groups of token ids whose embedding rows have trainable updates.
type TokenGroups = Sequence[Sequence[int]]


class WeightSlice(NamedTuple):
    """The part of a weight that belongs in one tensor."""

    path: str
    stack_index: tuple[int, ...]  # The layer and the expert, if the weight has those axes.
    layout: TensorLayout


def fetch_to_host(weight: jax.Array | np.ndarray, index: tuple[int, ...] = ()) -> np.ndarray:
    """Returns `weight[index]` in float32. With several hosts, all must call this together."""
    array = weight[index] if index else weight
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, np.float32)


def get_row_updates(
    weights: Weights, table_path: str, token_groups: TokenGroups
) -> dict[str, list[int]]:
    """Returns the token ids of each weight that updates rows of a table, by that weight's path."""
    prefix = table_path.removesuffix("embedding") + token_rows.ATTRIBUTE
    groups = {f"{prefix}/{index}/embedding": list(ids) for index, ids in enumerate(token_groups)}
    return {path: token_ids for path, token_ids in groups.items() if path in weights}


def group_by_tensor(
    paths: Iterable[str], weights: Weights, family: Family, task: str
) -> dict[str, list[WeightSlice]]:
    """Returns the slices of the weights at `paths` that form each tensor, by tensor name.

    A fused tensor has several slices, in order. Any other has one.

    Raises:
        InputError: The family has no tensor for a weight, or two weights map to the same one.
    """
    slices_by_name: dict[str, dict[int, WeightSlice]] = {}
    for path in paths:
        layout = find_tensor_layout(path, weights, family, task)
        if layout is None:
            raise _create_unmapped_error(family, path)
        position = layout.fused_index or 0
        for stack_index, name in layout.list_tensor_names(weights[path].shape).items():
            slices = slices_by_name.setdefault(name, {})
            if position in slices:
                raise _create_unmapped_error(family, path)
            slices[position] = WeightSlice(path, stack_index, layout)
    return {
        name: [slices[position] for position in sorted(slices)]
        for name, slices in slices_by_name.items()
    }


def convert_weights(
    weights: Weights,
    family: Family,
    task: str,
    lora_scale: float = 0,
    token_groups: TokenGroups = (),
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the float32 value of each of transformers' tensors, with LoRA merged.

    Args:
        weights: The model's weights.
        family: The target architecture.
        task: The end of the name of transformers' class, such as "CausalLM".
        lora_scale: The factor of the product of each pair of LoRA matrices.
        token_groups: The token ids of each weight that updates embedding rows.

    Raises:
        InputError: The family has no tensor for a weight.
    """
    paths = [
        path
        for path in weights
        if "/lora_" not in path and not path.startswith(family.unused_weight_prefixes)
    ]
    for name, slices in group_by_tensor(paths, weights, family, task).items():
        yield name, _assemble_tensor(weights, slices, lora_scale, token_groups)
        if name.endswith("running_mean"):  # transformers would report this counter as missing.
            yield name.replace("running_mean", "num_batches_tracked"), np.zeros((), np.int64)


def save_tensors(tensors: Iterable[tuple[str, np.ndarray]], output_directory: Path) -> None:
    """Writes model.safetensors or, above `MAX_SHARD_BYTES`, numbered shards and their index."""
    # A shard's name includes the number of shards, so each is first written under its number.
    names_by_shard = []
    total_bytes = 0
    for number, shard in enumerate(_split_into_shards(tensors), 1):
        safetensors.numpy.save_file(shard, output_directory / str(number), {"format": "pt"})
        names_by_shard.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    shard_count = len(names_by_shard)
    if shard_count == 1:
        (output_directory / "1").rename(output_directory / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for number, tensor_names in enumerate(names_by_shard, 1):
        file_name = f"model-{number:05}-of-{shard_count:05}.safetensors"
        (output_directory / str(number)).rename(output_directory / file_name)
        weight_map |= dict.fromkeys(tensor_names, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (output_directory / INDEX_FILE).write_text(json.dumps(index, indent=1))


def _create_unmapped_error(family: Family, path: str) -> InputError:
    return InputError(
        f"transformers' {family.name} has no tensor for the weight {path}; "
        "export as onnx or stablehlo"
    )


def _assemble_tensor(
    weights: Weights, slices: Sequence[WeightSlice], lora_scale: float, token_groups: TokenGroups
) -> np.ndarray:
    arrays = [_convert_slice(weights, part, lora_scale, token_groups) for part in slices]
    return np.ascontiguousarray(np.concatenate(arrays, axis=-1))


def _convert_slice(
    weights: Weights, weight_slice: WeightSlice, lora_scale: float, token_groups: TokenGroups
) -> np.ndarray:
    """Returns a slice in its tensor's layout, with its LoRA adapter and row updates added."""
    path, stack_index, layout = weight_slice
    array = fetch_to_host(weights[path], stack_index)
    module_prefix = path.removesuffix("kernel")
    if f"{module_prefix}lora_a" in weights:
        lora_a = fetch_to_host(weights[f"{module_prefix}lora_a"], stack_index)
        lora_b = fetch_to_host(weights[f"{module_prefix}lora_b"], stack_index)
        array = array + lora_scale * lora_a @ lora_b
    row_updates = get_row_updates(weights, path, token_groups)
    if row_updates:
        array = array.copy()  # It may be a view of the weight.
        for update_path, token_ids in row_updates.items():
            array[token_ids] += fetch_to_host(weights[update_path])
    if layout.skipped_rows:
        array = np.pad(array, ((layout.skipped_rows, 0), (0, 0)))
    return (array - layout.value_offset).transpose(layout.get_axis_order(array.ndim))


def _split_into_shards(
    tensors: Iterable[tuple[str, np.ndarray]],
) -> Iterator[dict[str, np.ndarray]]:
    """Yields groups of up to `MAX_SHARD_BYTES`. Each is valid only until the next is requested."""
    shard: dict[str, np.ndarray] = {}
    shard_bytes = 0
    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            yield shard
            shard.clear()  # This frees the tensors although the caller still refers to the dict.
            shard_bytes = 0
        shard[name] = tensor
        shard_bytes += tensor.nbytes
    yield shard
