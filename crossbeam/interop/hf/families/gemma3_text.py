"""Gemma 3's text model: Qwen3 with sandwich norms, and sliding windows in most layers."""

import dataclasses
from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf import attention_settings
from crossbeam.interop.hf.attention_settings import FULL_ATTENTION, SLIDING_ATTENTION
from crossbeam.interop.hf.families.qwen3 import FAMILY as QWEN3
from crossbeam.interop.hf.family import HfConfig, ModelFields, UnsupportedSettingError


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    # The layers with a sliding window have their own RoPE base, to which `rope_scaling` and
    # `rope_theta` do not apply.
    rope_parameters = hf_config.get("rope_parameters")
    default_window_base = hf_config.get("rope_local_base_freq", 1e4)
    window_rope = attention_settings.read_rope(
        {"rope_parameters": rope_parameters}, default_window_base, SLIDING_ATTENTION
    )
    if window_rope["rope_scaling"]:
        supported = "unscaled RoPE in sliding windows"
        raise UnsupportedSettingError("rope_parameters", rope_parameters, supported)
    window = hf_config.get("sliding_window", 4096)
    full_attention_period = hf_config.get("sliding_window_pattern", 6)
    is_sliding = [(layer + 1) % full_attention_period > 0 for layer in range(fields["layers"])]
    return {
        **attention_settings.read_rope(hf_config, 1e6, FULL_ATTENTION),
        **attention_settings.read_windows(hf_config, window, is_sliding),
        **attention_settings.read_attention_bias(hf_config),
        "window_rotary_base": window_rope["rotary_base"],
    }


def _write_keys(model_config: Model) -> dict[str, Any]:
    window_rope = attention_settings.create_rope_parameters(model_config.window_rotary_base)
    return {
        **attention_settings.write_rope(model_config, {SLIDING_ATTENTION: window_rope}),
        **attention_settings.write_windows(model_config),
        **attention_settings.write_attention_bias(model_config),
        "rope_local_base_freq": model_config.window_rotary_base,
        "query_pre_attn_scalar": round(model_config.query_scalar),
        "final_logit_softcapping": model_config.logit_softcap or None,
    }


FAMILY = dataclasses.replace(
    QWEN3,
    name="gemma3_text",
    class_prefix="Gemma3",
    field_keys=QWEN3.field_keys
    | {
        "vocab_size": ("vocab_size", 262208),
        "kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 256),
        "context": ("max_position_embeddings", 131072),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "query_scalar": ("query_pre_attn_scalar", 256),
        "logit_softcap": ("final_logit_softcapping", 0.0),
    },
    fixed_fields=QWEN3.fixed_fields | {"sandwich_norm": True, "scale_embeddings": True},
    read_fields=_read_fields,
    write_keys=_write_keys,
    # transformers reads attn_logit_softcapping, but never applies it.
    required_keys=QWEN3.required_keys
    | {"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    layer_modules=QWEN3.layer_modules
    | {
        "after_attention": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    },
    norm_offset=1,
)
