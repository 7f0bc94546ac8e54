"""DistilBERT, for classification."""

from crossbeam.interop.hf.family import Family

FAMILY = Family(
    name="distilbert",
    kind="encoder",
    class_prefix="DistilBert",
    supported_tasks=("SequenceClassification", "MultipleChoice"),
    field_keys={
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "mlp_width": ("hidden_dim", 3072),
        "vocab_size": ("vocab_size", 30522),
        "context": ("max_position_embeddings", 512),
        "activation": ("activation", "gelu"),
    },
    fixed_fields={"segments": 0, "pooler": "relu", "norm_eps": 1e-12},
    key_aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    required_keys={"sinusoidal_pos_embds": False},
    dropout_keys={"dropout": "dropout", "attention_dropout": "attention_dropout"},
    body_prefix="distilbert",
    modules={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "norm": "embeddings.LayerNorm",
        "pooler": "^pre_classifier",
        "classifier": "^classifier",
    },
    layer_prefix="transformer.layer",
    layer_modules={
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
)
