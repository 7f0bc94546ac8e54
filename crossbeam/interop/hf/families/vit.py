"""The vision transformer."""

from crossbeam.interop.hf.family import COMMON_FIELD_KEYS, Family

FAMILY = Family(
    name="vit",
    kind="vit",
    class_prefix="ViT",
    field_keys={
        **COMMON_FIELD_KEYS,
        "patch": ("patch_size", 16),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
    },
    required_keys={"qkv_bias": True, "num_channels": 3},
    dropout_keys={
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    body_prefix="vit",
    modules={
        "patches": "embeddings.patch_embeddings.projection",
        "class_embedding": "embeddings.cls_token",
        "position_embedding": "embeddings.position_embeddings",
        "norm": "layernorm",
        "classifier": "^classifier",
    },
    layer_prefix="encoder.layer",
    layer_modules={
        "attention_norm": "layernorm_before",
        "query": "attention.attention.query",
        "key": "attention.attention.key",
        "value": "attention.attention.value",
        "output": "attention.output.dense",
        "mlp_norm": "layernorm_after",
        "up": "intermediate.dense",
        "down": "output.dense",
    },
)
