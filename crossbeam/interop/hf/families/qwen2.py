"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and windows in the later layers."""

import dataclasses
from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf import attention_settings
from crossbeam.interop.hf.families.llama import FAMILY as LLAMA
from crossbeam.interop.hf.family import HfConfig, ModelFields


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    window = hf_config.get("sliding_window", 4096) if hf_config.get("use_sliding_window") else None
    first_sliding_layer = hf_config.get("max_window_layers", 28)
    is_sliding = [layer >= first_sliding_layer for layer in range(fields["layers"])]
    return {
        **attention_settings.read_rope(hf_config),
        **attention_settings.read_windows(hf_config, window, is_sliding),
    }


def _write_keys(model_config: Model) -> dict[str, Any]:
    return {
        **attention_settings.write_rope(model_config),
        **attention_settings.write_windows(model_config),
        "use_sliding_window": any(model_config.window),
    }


FAMILY = dataclasses.replace(
    LLAMA,
    name="qwen2",
    class_prefix="Qwen2",
    field_keys=LLAMA.field_keys | {"context": ("max_position_embeddings", 32768)},
    fixed_fields=LLAMA.fixed_fields | {"attention_bias": "qkv"},
    read_fields=_read_fields,
    write_keys=_write_keys,
)
