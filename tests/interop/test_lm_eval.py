"""The back end for lm-evaluation-harness. integration/test_lm_eval_parity.py has real models."""

import numpy as np
import pytest
from scipy.special import log_softmax
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam.analysis import benchmarks

pytestmark = pytest.mark.slow

CONTEXT_LENGTH = 16


def compute_log_likelihood(model, context, continuation):
    """Scores one pair, after dropping the first tokens of a context that is too long."""
    inputs = (context + continuation)[-CONTEXT_LENGTH - 1 : -1]
    padded_inputs = inputs + [0] * (CONTEXT_LENGTH - len(inputs))
    logits = np.asarray(model(np.array([padded_inputs])))[0]
    log_probs = log_softmax(logits[len(inputs) - len(continuation) : len(inputs)], axis=-1)
    return log_probs[range(len(continuation)), continuation].sum()


def test_batched_likelihoods_on_mesh_match_single_examples(tmp_path, text):
    config = make_tiny_config(text, mesh__fsdp=2, mesh__tensor=2, model__ngrams=3)
    run = crossbeam.train(config, tmp_path)
    rng = np.random.default_rng(0)
    pairs = [
        (rng.integers(97, 123, rng.integers(1, 20)).tolist(), rng.integers(97, 123, 3).tolist())
        for _ in range(30)
    ]
    likelihoods = benchmarks.create_backend(run._setup, run.weights).score_pairs(pairs)
    for (context, continuation), (actual, _) in zip(pairs, likelihoods, strict=True):
        expected = compute_log_likelihood(run.model, context, continuation)
        assert actual == pytest.approx(expected, abs=1e-3)
