"""GPT-2, whose kernels have their input axis first, and whose Q, K and V are one tensor."""

from crossbeam.interop.hf.family import Family

FAMILY = Family(
    name="gpt2",
    kind="decoder",
    class_prefix="GPT2",
    class_names={"CausalLM": "GPT2LMHeadModel"},
    field_keys={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "mlp_width": ("n_inner", 0),
        "vocab_size": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "norm_eps": ("layer_norm_epsilon", 1e-05),
        "activation": ("activation_function", "gelu_new"),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    key_aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    required_keys={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    dropout_keys={
        "embd_pdrop": "dropout",
        "resid_pdrop": "dropout",
        "attn_pdrop": "attention_dropout",
    },
    body_prefix="transformer",
    modules={"tokens": "wte", "positions": "wpe", "norm": "ln_f", "head": "^lm_head"},
    layer_prefix="h",
    layer_modules={
        "attention_norm": "ln_1",
        "query": "attn.c_attn",
        "key": "attn.c_attn",
        "value": "attn.c_attn",
        "output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    transposes_kernels=False,
    fused_modules=("query", "key", "value"),
)
