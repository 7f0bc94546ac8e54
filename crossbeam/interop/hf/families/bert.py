"""BERT, with its heads for classification, masked tokens and next-sentence prediction."""

from crossbeam.interop.hf.family import COMMON_FIELD_KEYS, Family

FAMILY = Family(
    name="bert",
    kind="encoder",
    class_prefix="Bert",
    field_keys={
        **COMMON_FIELD_KEYS,
        "vocab_size": ("vocab_size", 30522),
        "context": ("max_position_embeddings", 512),
        "segments": ("type_vocab_size", 2),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
    },
    required_keys={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
    },
    dropout_keys={
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    body_prefix="bert",
    modules={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "segments": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
        "classifier": "^classifier",
        "next_sentence": "^cls.seq_relationship",
        "mlm_dense": "^cls.predictions.transform.dense",
        "mlm_norm": "^cls.predictions.transform.LayerNorm",
        "mlm_bias": "^cls.predictions",
    },
    layer_prefix="encoder.layer",
    layer_modules={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
)
