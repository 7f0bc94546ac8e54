"""The language model's logits and losses, against NumPy and SciPy."""

import copy
import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import logsumexp
from support.language_models import (
    CONTEXT,
    VOCAB_SIZE,
    compute_logits,
    create_language_model,
    get_language_model,
)
from support.model_setups import load_example_class
from support.tiny_configs import make_tiny_config, resolve_workload
from support.tiny_models import create_random_module

from crossbeam.config import Model
from crossbeam.models.language_model import LanguageModel

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(3, CONTEXT))


def to_float64(variable):
    return np.asarray(variable[...], np.float64)


def apply_softcap(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def apply_linear(config, layer, x):
    y = x @ to_float64(layer.kernel)
    return y + to_float64(layer.bias) if config.bias else y


def apply_norm(config, layer, x):
    if config.norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    y = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * to_float64(layer.scale)
    return y + to_float64(layer.bias) if config.bias else y


def apply_rope(config, x):
    if config.positions != "rotary":
        return x
    length, width = x.shape
    angles = np.outer(np.arange(length), 10_000 ** (-np.arange(0, width, 2) / width))
    rotated = (x[:, : width // 2] + 1j * x[:, width // 2 :]) * np.exp(1j * angles)
    return np.hstack([rotated.real, rotated.imag])


def apply_attention(config, attention, x, window):
    head_width = config.head_dim or config.width // config.heads
    q, k, v = (
        apply_linear(config, layer, x).reshape(len(x), -1, head_width)
        for layer in (attention.query, attention.key, attention.value)
    )
    outputs = []
    for head in range(config.heads):
        key_head = head * k.shape[1] // config.heads
        scores = apply_rope(config, q[:, head]) @ apply_rope(config, k[:, key_head]).T
        weights = np.tril(np.exp(apply_softcap(scores / np.sqrt(head_width), config.softcap)))
        if window:
            weights = np.triu(weights, 1 - window)
        outputs.append(weights / weights.sum(1, keepdims=True) @ v[:, key_head])
    return apply_linear(config, attention.output, np.hstack(outputs))


def apply_mlp(config, mlp, x):
    up = apply_linear(config, mlp.up, x)
    if config.gated:
        gate = apply_linear(config, mlp.gate, x)
        hidden = up * gate / (1 + np.exp(-gate))
    else:
        hidden = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
    return apply_linear(config, mlp.down, hidden)


def compute_reference_logits(model, tokens):
    """Computes the published architectures for one row, a head at a time, in NumPy's float64."""
    config = model.config
    x = to_float64(model.tokens.embedding)[tokens]
    if model.positions is not None:
        x += to_float64(model.positions.embedding)[: len(tokens)]
    for index, layer in enumerate(model.stack.layers()):
        window = config.window[index % len(config.window)] if config.window else 0
        attention_input = apply_norm(config, layer.attention_norm, x)
        x = x + apply_attention(config, layer.attention, attention_input, window)
        x = x + apply_mlp(config, layer.mlp, apply_norm(config, layer.mlp_norm, x))
    head = model.tokens if config.tie_embeddings else model.head
    logits = apply_norm(config, model.norm, x) @ to_float64(head.embedding).T
    return apply_softcap(logits, config.logit_softcap)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "windows_and_softcaps"])
def test_logits_match_numpy(architecture):
    model = get_language_model(architecture)
    expected = [compute_reference_logits(model, row) for row in TOKENS]
    np.testing.assert_allclose(compute_logits(model, TOKENS), expected, atol=1e-4)


@pytest.fixture
def z_loss_model():
    model = copy.deepcopy(get_language_model("windows_and_softcaps"))
    model.config = dataclasses.replace(model.config, z_loss=0.1)
    return model


def test_z_loss_and_softcapped_loss_match_scipy(z_loss_model):
    targets = TOKENS[::-1]
    logits = np.array(compute_logits(z_loss_model, TOKENS))
    log_z = logsumexp(logits, -1)
    target_logits = np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    terms = z_loss_model.compute_losses(TOKENS, targets)
    np.testing.assert_allclose(terms["loss/z"], 0.1 * log_z**2, rtol=1e-4)
    np.testing.assert_allclose(terms["loss/task"], log_z - target_logits, atol=1e-4)


def test_evaluation_omits_z_loss(z_loss_model):
    z_loss_model.eval()
    assert list(z_loss_model.compute_losses(TOKENS, TOKENS)) == ["loss"]


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_packed_row_has_the_losses_of_its_separate_documents(text, positions):
    config = make_tiny_config(
        text,
        data__document_mask=True,
        model__positions=positions,
        model__ngrams=3,
        model__ngram_buckets=32,
    )
    workload = resolve_workload(config)
    model = create_random_module(lambda: workload.model(nnx.Rngs(0)))
    compute_loss = jax.jit(workload.loss)
    documents = [b"ab\0", b"\0cdefg\0", b"\0hijklmno"]  # Each one's last token is only a target.
    separate = np.array([list(document) + [-1] * (17 - len(document)) for document in documents])
    packed = np.array([list(b"ab\0cdefg\0hijklmno")] * 3)
    actual = compute_loss(model, packed)["loss"].total[0]
    expected = compute_loss(model, separate)["loss"].total.sum()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_packed_row_has_the_features_of_its_separate_documents():
    mlps = (None, load_example_class("recurrent_mlp", "RecurrentMLP"))
    config = Model(2, 16, 2, ngrams=3, ngram_buckets=32, experts=4, window=(3, 0), mlp=mlps)
    model = create_language_model(config, context=8)
    compute_features = jax.jit(LanguageModel.compute_features)
    tokens = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
    actual = compute_features(model, tokens, np.array([[0] * 4 + [1] * 4]))
    expected = compute_features(model, tokens.reshape(2, 4))
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-4)
