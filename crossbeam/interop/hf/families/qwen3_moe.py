"""Qwen3 with a mixture of experts."""

import dataclasses
from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf.families.qwen3 import FAMILY as QWEN3
from crossbeam.interop.hf.family import HfConfig, ModelFields, UnsupportedSettingError


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    dense_layers = sorted(hf_config.get("mlp_only_layers") or [])
    if dense_layers != list(range(len(dense_layers))):
        raise UnsupportedSettingError("mlp_only_layers", dense_layers, "a list of the first layers")
    # Unlike in Qwen3, a sliding window applies to every layer.
    qwen3_config = {**hf_config, "max_window_layers": 0, "layer_types": None}
    return {
        **QWEN3.read_fields(qwen3_config, fields),
        "experts": hf_config.get("num_local_experts") or hf_config.get("num_experts", 128),
        "dense_layers": len(dense_layers),
        "gates": "normalised" if hf_config.get("norm_topk_prob") else "raw",
    }


def _write_keys(model_config: Model) -> dict[str, Any]:
    qwen3_config = QWEN3.write_keys(model_config)
    del qwen3_config["layer_types"]
    return {
        **qwen3_config,
        "num_experts": model_config.experts,
        "num_local_experts": model_config.experts,
        "mlp_only_layers": list(range(model_config.dense_layers)),
        "norm_topk_prob": model_config.normalises_gates,
    }


FAMILY = dataclasses.replace(
    QWEN3,
    name="qwen3_moe",
    class_prefix="Qwen3Moe",
    field_keys=QWEN3.field_keys
    | {
        "head_dim": ("head_dim", 0),
        "kv_heads": ("num_key_value_heads", 4),
        "expert_width": ("moe_intermediate_size", 768),
        "experts_per_token": ("num_experts_per_tok", 8),
    },
    read_fields=_read_fields,
    write_keys=_write_keys,
    required_keys=QWEN3.required_keys | {"decoder_sparse_step": 1},
    expert_modules={
        "router": "mlp.gate",
        "gate": "mlp.experts.{}.gate_proj",
        "up": "mlp.experts.{}.up_proj",
        "down": "mlp.experts.{}.down_proj",
    },
)
