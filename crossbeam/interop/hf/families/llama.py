"""Llama, and the models that share its code, such as SmolLM."""

from typing import Any

from crossbeam.config import Model
from crossbeam.interop.hf import attention_settings
from crossbeam.interop.hf.family import COMMON_FIELD_KEYS, Family, HfConfig, ModelFields


def _read_fields(hf_config: HfConfig, fields: ModelFields) -> dict[str, Any]:
    return {
        **attention_settings.read_rope(hf_config),
        **attention_settings.read_attention_bias(hf_config),
        "bias": bool(hf_config.get("mlp_bias")),
    }


def _write_keys(model_config: Model) -> dict[str, Any]:
    return {
        **attention_settings.write_rope(model_config),
        **attention_settings.write_attention_bias(model_config),
        "mlp_bias": model_config.bias,
    }


FAMILY = Family(
    name="llama",
    kind="decoder",
    class_prefix="Llama",
    field_keys={
        **COMMON_FIELD_KEYS,
        "vocab_size": ("vocab_size", 32000),
        "kv_heads": ("num_key_value_heads", 0),
        "head_dim": ("head_dim", 0),
        "context": ("max_position_embeddings", 2048),
        "norm_eps": ("rms_norm_eps", 1e-06),
        "activation": ("hidden_act", "silu"),
        "tie_embeddings": ("tie_word_embeddings", False),
    },
    fixed_fields={"positions": "rotary", "norm": "rms", "gated": True, "bias": False},
    read_fields=_read_fields,
    write_keys=_write_keys,
    required_keys={"rope_interleaved": False, "partial_rotary_factor": 1},
    dropout_keys={"attention_dropout": "attention_dropout"},
    body_prefix="model",
    modules={"tokens": "embed_tokens", "norm": "norm", "head": "^lm_head"},
    layer_prefix="layers",
    layer_modules={
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
)
