"""Batched generation with a KV cache, against recomputing the model for each token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.language_models import (
    ARCHITECTURES,
    CONTEXT,
    VOCAB_SIZE,
    compute_logits,
    create_language_model,
    get_language_model,
)
from support.model_setups import load_example_class
from support.tiny_models import decode_greedily

import crossbeam
from crossbeam.config import Model
from crossbeam.generation.decode_loop import Generator, Prompt, SamplingOptions

GREEDY = SamplingOptions(VOCAB_SIZE, temperature=0.0)
PROMPTS = [[3, 1, 4], [5], [9, 2, 6, 5, 3, 5, 8]]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request):
    return get_language_model(request.param)


@pytest.fixture(scope="module")
def expected_completions(model):
    """The greedy continuation of each prompt, until the context is full."""
    return [decode_greedily(model, prompt, CONTEXT + 1 - len(prompt)) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def long_completions(model):
    return Generator(model)([Prompt(prompt, 30) for prompt in PROMPTS], GREEDY)


def test_cached_decoding_matches_recomputation(long_completions, expected_completions):
    for actual, expected in zip(long_completions, expected_completions, strict=True):
        assert actual[: len(expected)] == expected


def test_generation_continues_beyond_the_context(long_completions):
    assert [len(completion) for completion in long_completions] == [30] * 3


def test_generation_stops_before_an_end_token(model, expected_completions):
    end_token = expected_completions[0][3]
    options = GREEDY._replace(end_tokens=[end_token])
    actual = Generator(model)([Prompt(prompt, 5) for prompt in PROMPTS], options)
    expected = [
        tokens[: [*tokens[:5], end_token].index(end_token)] for tokens in expected_completions
    ]
    assert actual == expected


def test_sample_is_independent_of_its_batch():
    generate = Generator(get_language_model("llama"))
    options = SamplingOptions(VOCAB_SIZE)
    prompt = Prompt([3, 1], 8, seed=5)
    (expected,) = generate([prompt], options)
    _, actual = generate([Prompt([7] * 5, 3), prompt], options)
    assert actual == expected


def test_samples_follow_the_model_distribution():
    model = get_language_model("gpt2")
    prompts = [Prompt([3], 1, seed) for seed in range(1000)]
    samples = np.ravel(Generator(model)(prompts, SamplingOptions(VOCAB_SIZE)))
    actual = np.bincount(samples, minlength=VOCAB_SIZE) / len(prompts)
    expected = jax.nn.softmax(compute_logits(model, np.full((1, CONTEXT), 3))[0, 0])
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_experts_generate_as_the_full_model_does():
    model = create_language_model(Model(3, 16, 2, experts=4, shared_experts=1, dense_layers=1))
    assert Generator(model)([Prompt([3, 1], 6)], GREEDY) == [decode_greedily(model, [3, 1], 6)]


class HistoryMlp(crossbeam.MLP):
    """Adds the previous token's input, which it reads through `context.history`."""

    def __call__(self, x, context):
        previous_positions = jnp.maximum(context.positions - 1, 0)[..., None]
        previous = jnp.take_along_axis(context.history("x", x), previous_positions, 1)
        return super().__call__(x + previous, context)


class RecurrentSumMlp(crossbeam.MLP):
    def __call__(self, x, context):
        totals = context.recall("total", jnp.zeros_like(x[:, :1])) + x.cumsum(1)
        context.keep("total", totals[:, -1:])
        return super().__call__(totals, context)


class UncachedSumMlp(crossbeam.MLP):
    def __call__(self, x, context):
        return super().__call__(x.cumsum(1), context)


@pytest.mark.parametrize(
    ("mlp", "expected_method"),
    [(HistoryMlp, "cache"), (RecurrentSumMlp, "recurrent"), (UncachedSumMlp, "recompute")],
)
def test_part_that_mixes_tokens_generates_as_the_full_model_does(mlp, expected_method):
    attention = (load_example_class("alibi", "Alibi"), None)
    model = create_language_model(Model(layers=2, width=16, heads=2, mlp=mlp, attention=attention))
    prompts = [[3, 1, 4, 1], [5]]
    generate = Generator(model)
    assert generate.method == expected_method
    actual = generate([Prompt(prompt, 8) for prompt in prompts], GREEDY)
    assert actual == [decode_greedily(model, prompt, 8) for prompt in prompts]


def test_recurrent_example_generates_as_the_full_model_does():
    mlps = (None, load_example_class("recurrent_mlp", "RecurrentMLP"))
    config = Model(2, 16, 2, ngrams=3, ngram_buckets=32, experts=4, window=(3, 0), mlp=mlps)
    model = create_language_model(config, context=8)
    generate = Generator(model)
    assert generate.method == "recurrent"
    assert generate([Prompt([3, 1], 4)], GREEDY) == [decode_greedily(model, [3, 1], 4)]
