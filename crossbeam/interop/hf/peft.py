"""Writes LoRA adapters and a task's head in the format of the PEFT library, and reads them back.

Where a family fuses several crossbeam modules into one tensor, their adapters become one adapter
whose rank is the sum of theirs, with a block-diagonal B matrix.

A family is one Hugging Face architecture, such as Llama or BERT, as `Family` describes it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from crossbeam.config import Model
from crossbeam.errors import InputError
from crossbeam.interop.hf import safetensors_export
from crossbeam.interop.hf.family import Family
from crossbeam.interop.hf.safetensors_export import TokenGroups, Weights, WeightSlice, fetch_to_host

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"
TENSOR_PREFIX = "base_model.model."
TASK_TYPES = {"CausalLM": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}
TABLE_PATHS = ("tokens/embedding", "head/embedding")
# Despite its name, this tensor contains entire rows, which replace those of the table.
ROWS_SUFFIX = "token_adapter.trainable_tokens_delta"


class BaseModel(NamedTuple):
    """The published model that an adapter applies to."""

    name: str
    commit: str | None = None


class _UpdatedTable(NamedTuple):
    """An embedding table with trainable rows."""

    hf_module: str
    path: str
    row_updates: dict[str, list[int]]  # The token ids of each update, by its weight's path.


def write_adapter(
    weights: Weights,
    head_weights: Weights,
    family: Family,
    task: str,
    model_config: Model,
    base_model: BaseModel,
    output_directory: Path,
    token_groups: TokenGroups = (),
) -> None:
    """Writes adapter_config.json and adapter_model.safetensors.

    Args:
        weights: All of the model's weights.
        head_weights: Those of the task's head, which are saved in full.
        family: The base model's family.
        task: The end of the name of transformers' class, such as "CausalLM".
        model_config: The model's settings, for LoRA's rank and scale.
        base_model: The model that PEFT is to load under the adapter.
        output_directory: An existing directory.
        token_groups: The token ids of each weight that updates embedding rows.

    Raises:
        InputError: The model is a mixture of experts.
    """
    from scipy.linalg import block_diag  # Slow to import.

    if model_config.experts:
        raise InputError("PEFT can't give each expert an adapter; export as hf, which merges them")
    tensors = {}
    ranks = {}
    for hf_module, slices in _group_adapted_kernels(weights, family, task).items():
        a_matrices = _fetch_lora_matrices(weights, slices, "lora_a")
        b_matrices = _fetch_lora_matrices(weights, slices, "lora_b")
        tensors[f"{hf_module}.lora_A.weight"] = np.concatenate(a_matrices)
        tensors[f"{hf_module}.lora_B.weight"] = block_diag(*b_matrices)
        ranks[hf_module] = len(slices) * model_config.lora_rank

    trainable_token_ids = {}
    for table in _find_updated_tables(weights, family, task, token_groups):
        token_ids = [token for group in table.row_updates.values() for token in group]
        base_rows = fetch_to_host(weights[table.path][np.array(token_ids)])
        row_deltas = np.concatenate([fetch_to_host(weights[path]) for path in table.row_updates])
        tensors[f"{table.hf_module}.{ROWS_SUFFIX}"] = base_rows + row_deltas
        trainable_token_ids[table.hf_module] = token_ids

    head_tensors = dict(safetensors_export.convert_weights(head_weights, family, task))
    tensors |= head_tensors

    lora_scale = model_config.lora_scale
    fused_ranks = {module: rank for module, rank in ranks.items() if rank != model_config.lora_rank}
    adapter_config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES.get(task),
        "base_model_name_or_path": base_model.name,
        "revision": base_model.commit,
        "target_modules": list(ranks),
        "modules_to_save": _list_head_modules(head_tensors, family) or None,
        "r": model_config.lora_rank,
        "lora_alpha": lora_scale * model_config.lora_rank,
        "rank_pattern": fused_ranks,
        "alpha_pattern": {module: lora_scale * rank for module, rank in fused_ranks.items()},
        "fan_in_fan_out": not family.transposes_kernels,
    }
    if trainable_token_ids:
        adapter_config["trainable_token_indices"] = trainable_token_ids
    (output_directory / CONFIG_FILE).write_text(json.dumps(adapter_config, indent=1))
    safetensors.numpy.save_file(
        {TENSOR_PREFIX + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()},
        output_directory / TENSOR_FILE,
        {"format": "pt"},
    )


def read_adapter(
    weights: Weights, family: Family, task: str, directory: Path, token_groups: TokenGroups = ()
) -> dict[str, np.ndarray]:
    """Returns the LoRA weights that `write_adapter` wrote to `directory`, to verify an export.

    Each `lora_a` in the result is multiplied by the scale in adapter_config.json. The other
    arguments are as for `write_adapter`.
    """
    adapter_config = json.loads((directory / CONFIG_FILE).read_text())
    tensors = safetensors.numpy.load_file(directory / TENSOR_FILE)
    lora_weights = {
        path: np.zeros(weights[path].shape, np.float32) for path in weights if "/lora_" in path
    }
    for hf_module, slices in _group_adapted_kernels(weights, family, task).items():
        alpha = adapter_config["alpha_pattern"].get(hf_module, adapter_config["lora_alpha"])
        rank = adapter_config["rank_pattern"].get(hf_module, adapter_config["r"])
        scale = alpha / rank
        a_blocks = np.split(tensors[f"{TENSOR_PREFIX}{hf_module}.lora_A.weight"], len(slices))
        b_block_rows = np.split(tensors[f"{TENSOR_PREFIX}{hf_module}.lora_B.weight"], len(slices))
        for position, (path, stack_index, _) in enumerate(slices):
            b_block = np.split(b_block_rows[position], len(slices), axis=1)[position]
            lora_weights[path.replace("kernel", "lora_a")][stack_index] = (
                scale * a_blocks[position].T
            )
            lora_weights[path.replace("kernel", "lora_b")][stack_index] = b_block.T
    for table in _find_updated_tables(weights, family, task, token_groups):
        stored_ids = adapter_config["trainable_token_indices"][table.hf_module]
        stored_rows = tensors[f"{TENSOR_PREFIX}{table.hf_module}.{ROWS_SUFFIX}"]
        row_by_token = dict(zip(stored_ids, stored_rows, strict=True))
        for path, token_ids in table.row_updates.items():
            base_rows = fetch_to_host(weights[table.path][np.array(token_ids)])
            lora_weights[path] = np.stack([row_by_token[token] for token in token_ids]) - base_rows
    return lora_weights


def _group_adapted_kernels(
    weights: Weights, family: Family, task: str
) -> dict[str, list[WeightSlice]]:
    """Returns the slices of the kernels that have adapters, by the name of transformers' module."""
    paths = [path.replace("lora_a", "kernel") for path in weights if path.endswith("lora_a")]
    slices_by_tensor = safetensors_export.group_by_tensor(paths, weights, family, task)
    return {name.removesuffix(".weight"): slices for name, slices in slices_by_tensor.items()}


def _fetch_lora_matrices(
    weights: Weights, kernel_slices: Iterable[WeightSlice], leaf: str
) -> list[np.ndarray]:
    """Returns the `leaf` ("lora_a" or "lora_b") of each kernel, transposed as PyTorch stores it."""
    return [
        fetch_to_host(weights[path.replace("kernel", leaf)], stack_index).T
        for path, stack_index, _ in kernel_slices
    ]


def _find_updated_tables(
    weights: Weights, family: Family, task: str, token_groups: TokenGroups
) -> Iterator[_UpdatedTable]:
    """Yields each embedding table of which LoRA trains some rows."""
    for path in TABLE_PATHS:
        row_updates = safetensors_export.get_row_updates(weights, path, token_groups)
        if row_updates:
            (tensor_name,) = safetensors_export.group_by_tensor([path], weights, family, task)
            yield _UpdatedTable(tensor_name.removesuffix(".weight"), path, row_updates)


def _list_head_modules(head_tensors: Mapping[str, np.ndarray], family: Family) -> list[str]:
    """Returns PEFT's `modules_to_save`.

    Outside the body, only top-level modules are listed: PEFT always wraps the entire `classifier`,
    and fails if its submodules are listed too.
    """
    modules = set()
    for name in head_tensors:
        if name.startswith(family.body_prefix):
            modules.add(name.rpartition(".")[0])
        else:
            modules.add(name.partition(".")[0])
    return sorted(modules)
