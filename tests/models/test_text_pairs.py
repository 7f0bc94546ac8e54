"""Packing BERT's texts two to a row doesn't change their scores."""

import jax
import numpy as np
import pytest
from flax import nnx

from crossbeam.config import Model
from crossbeam.models import text_pairs
from crossbeam.models.bert import Bert


@pytest.mark.parametrize("seed", range(3))
def test_paired_texts_score_as_separate_texts(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 13, 10)
    tokens = np.where(np.arange(12) < lengths[:, None], rng.integers(0, 50, (10, 12)), -1)
    segments = rng.integers(0, 2, (10, 12))
    packed_length = text_pairs.compute_packed_length(lengths)
    assert packed_length < 2 * lengths.max()
    model = Bert(Model(layers=1, width=16, kv_heads=2, init="gpt2"), 50, 12, 3, nnx.Rngs(seed))
    model = jax.tree.map(lambda weight: weight * 10, model)
    compute_scores = jax.jit(Bert.__call__, static_argnums=3)
    actual = compute_scores(model, tokens, segments, packed_length)
    np.testing.assert_allclose(actual, compute_scores(model, tokens, segments, 0), atol=1e-4)
