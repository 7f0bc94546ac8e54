"""Mistral, which is Llama with one sliding window for all layers."""

import dataclasses
from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf import attention_settings
from crossbeam.interop.hf.families.llama import FAMILY as LLAMA
from crossbeam.interop.hf.family import HfConfig, ModelFields


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    window = hf_config.get("sliding_window", 4096)
    return attention_settings.read_rope(hf_config) | {"window": (window,) if window else ()}


def _write_keys(model_config: Model) -> dict[str, Any]:
    window = max(model_config.window) or None
    return attention_settings.write_rope(model_config) | {"sliding_window": window}


FAMILY = dataclasses.replace(
    LLAMA,
    name="mistral",
    class_prefix="Mistral",
    field_keys=LLAMA.field_keys
    | {"kv_heads": ("num_key_value_heads", 8), "context": ("max_position_embeddings", 131072)},
    read_fields=_read_fields,
    write_keys=_write_keys,
    required_keys=LLAMA.required_keys | {"layer_types": None},
)
