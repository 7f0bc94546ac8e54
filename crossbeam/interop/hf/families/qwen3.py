"""Qwen3, which has QK norm in place of Qwen2's biases."""

import dataclasses
from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf import attention_settings
from crossbeam.interop.hf.families.qwen2 import FAMILY as QWEN2
from crossbeam.interop.hf.family import HfConfig, ModelFields


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    return QWEN2.read_fields(hf_config, fields) | attention_settings.read_attention_bias(hf_config)


def _write_keys(model_config: Model) -> dict[str, Any]:
    return QWEN2.write_keys(model_config) | attention_settings.write_attention_bias(model_config)


FAMILY = dataclasses.replace(
    QWEN2,
    name="qwen3",
    class_prefix="Qwen3",
    field_keys=QWEN2.field_keys | {"head_dim": ("head_dim", 128)},
    fixed_fields=QWEN2.fixed_fields | {"qk_norm": True, "qk_gain": True},
    read_fields=_read_fields,
    write_keys=_write_keys,
    layer_modules=QWEN2.layer_modules
    | {"query_gain": "self_attn.q_norm", "key_gain": "self_attn.k_norm"},
)
