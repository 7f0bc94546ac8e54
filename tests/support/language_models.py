"""Tiny language models of several architectures, with random weights."""

import functools

import jax
from flax import nnx

from crossbeam.config import Model
from crossbeam.models.language_model import LanguageModel
from support.tiny_models import create_random_module

VOCAB_SIZE = 11
CONTEXT = 12
LLAMA = {"positions": "rotary", "norm": "rms", "activation": "silu", "gated": True, "bias": False}
ARCHITECTURES = {
    "gpt2": Model(layers=2, width=16, heads=4),
    "llama": Model(layers=2, width=16, heads=4, kv_heads=2, tie_embeddings=False, **LLAMA),
    "windows_and_softcaps": Model(
        layers=3,
        width=16,
        heads=3,
        kv_heads=1,
        head_dim=8,
        window=(3, 0),
        softcap=2.0,
        logit_softcap=3.0,
        **LLAMA,
    ),
    "qk_norm_and_ngrams": Model(
        layers=2, width=16, heads=2, qk_norm=True, ngrams=3, ngram_buckets=32, **LLAMA
    ),
}


def create_language_model(config, context=CONTEXT):
    """Returns a model of `VOCAB_SIZE` tokens with random weights."""
    return create_random_module(lambda: LanguageModel(config, VOCAB_SIZE, context, nnx.Rngs(0)))


@functools.cache
def get_language_model(architecture):
    """Returns the shared model for a key of `ARCHITECTURES`. Callers must not change it."""
    return create_language_model(ARCHITECTURES[architecture])


@jax.jit
def compute_logits(model, tokens):
    return model(tokens)
