"""Tiny models with random weights, and a reference decoder."""

import json
from pathlib import Path

import numpy as np

from support.datasets import generate_text


def write_llama_checkpoint(directory, eos="</s>", **hf_config):
    """Writes a one-layer Llama as transformers saves one, and returns its directory.

    Args:
        directory: The directory to create.
        eos: The tokenizer's `eos_token`.
        **hf_config: Entries that are added to config.json, or replace its entries.
    """
    directory = Path(directory)
    directory.mkdir()
    _write_tokenizer(directory / "tokenizer.json")
    token_ids = {"bos_token_id": 1, "eos_token_id": 2}
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 128,
    }
    json_files = {
        "config.json": {"model_type": "llama"} | token_ids | sizes | hf_config,
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": eos},
        "generation_config.json": token_ids | {"temperature": 0.6, "do_sample": True},
    }
    for name, content in json_files.items():
        (directory / name).write_text(json.dumps(content))
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}")
    _write_weights(directory / "model.safetensors")
    return directory


def _write_tokenizer(path):
    """Writes a SentencePiece-style BPE tokenizer that starts each text with <s>."""
    import tokenizers

    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    texts = [
        generate_text(2000),
        "Name a city. Answer:\nParis Rome 0123456789",
        "Answer: Paris Answer: Rome",
    ]
    special_tokens = ["<unk>", "<s>", "</s>", "<|end|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=120, special_tokens=special_tokens)
    bpe.train_from_iterator(texts, trainer)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    bpe.save(str(path))


def _write_weights(path):
    import safetensors.numpy

    layer_shapes = {f"self_attn.{name}_proj": (16, 16) for name in "qkvo"} | {
        "mlp.down_proj": (16, 32),
        "mlp.up_proj": (32, 16),
        "mlp.gate_proj": (32, 16),
        "input_layernorm": 16,
        "post_attention_layernorm": 16,
    }
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer_shapes.items()}
    shapes |= {"model.embed_tokens": (128, 16), "model.norm": 16, "lm_head": (128, 16)}
    rng = np.random.default_rng(0)
    arrays = {}
    for name, shape in shapes.items():
        mean = 1 if "norm" in name else 0
        arrays[f"{name}.weight"] = np.float32(rng.normal(0, 0.1, shape) + mean)
    safetensors.numpy.save_file(arrays, path)


def create_random_module(constructor):
    """Returns `constructor()`, with random weights large enough that each affects the output."""
    import jax
    from flax import nnx

    leaves, structure = jax.tree.flatten(nnx.eval_shape(constructor))
    rng = np.random.default_rng(0)
    return structure.unflatten(
        jax.numpy.asarray(rng.normal(0, 0.5, leaf.shape), leaf.dtype) for leaf in leaves
    )


def decode_greedily(model, prompt, token_count):
    """Returns the greedy continuation of `prompt`, computed with no KV cache."""
    import jax

    compute_logits = jax.jit(type(model).__call__)
    tokens = list(prompt)
    for _ in range(token_count):
        row = np.pad(tokens, (0, model.context - len(tokens)), constant_values=7)
        tokens.append(int(compute_logits(model, row[None])[0, len(tokens) - 1].argmax()))
    return tokens[len(prompt) :]
