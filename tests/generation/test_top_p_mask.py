"""Nucleus sampling's mask, against a sort in NumPy."""

import jax
import numpy as np
import pytest

from crossbeam.generation.token_sampler import compute_top_p_mask


@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9])
def test_mask_keeps_the_fewest_tokens_that_reach_top_p(top_p):
    probs = np.random.default_rng(0).dirichlet([0.3] * 50, 20).astype(np.float32)
    descending_probs = -np.sort(-probs)
    last_indices = np.count_nonzero(descending_probs.cumsum(1) < top_p, axis=1, keepdims=True)
    min_probs = np.take_along_axis(descending_probs, last_indices, 1)
    np.testing.assert_array_equal(jax.jit(compute_top_p_mask)(probs, top_p), probs >= min_probs)
