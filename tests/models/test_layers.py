"""The statistics of dropout's masks."""

import jax
import numpy as np
import pytest

from crossbeam.models.layers import apply_dropout


@pytest.fixture(scope="module")
def masks():
    """Dropout at a rate of 0.25, applied to ones with each of two keys."""
    keys = [jax.random.key(seed) for seed in range(2)]
    return np.array([apply_dropout(np.ones((200, 256)), 0.25, key) for key in keys])


def test_dropout_preserves_the_mean(masks):
    assert np.unique(masks).tolist() == pytest.approx([0, 4 / 3])
    assert masks.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["keys", "rows", "columns"])
def test_dropout_is_uncorrelated(masks, axis):
    assert abs(np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]) < 0.015
