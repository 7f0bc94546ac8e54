"""Random training patches, and sliding-window inference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossbeam.data.volume import patch_extraction
from crossbeam.data.volume.patch_extraction import PatchSamplingConfig

SHAPES = st.tuples(*[st.integers(1, 11)] * 3)


def compute_window_scores(score_patch, image, window_shape, overlap):
    slabs = patch_extraction.compute_sliding_window_scores(
        score_patch, image, window_shape, overlap
    )
    return np.concatenate(list(slabs))


@given(SHAPES, SHAPES, st.sampled_from([0, 0.25, 0.5]))
def test_sliding_window_with_identity_reconstructs_the_volume(shape, window_shape, overlap):
    image = np.random.default_rng(0).standard_normal((*shape, 2), np.float32)
    actual = compute_window_scores(lambda patch: patch, image, window_shape, overlap)
    np.testing.assert_allclose(actual, image, atol=1e-5)


@given(SHAPES, st.integers(0, 999))
def test_foreground_patch_has_the_foreground_aligned_with_its_mask(shape, seed):
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, np.uint8)
    foreground_index = rng.integers(mask.size)
    mask.flat[foreground_index] = 1
    config = PatchSamplingConfig(patch=(4, 6, 8), foreground=1, flip="all")
    image_patch, mask_patch = patch_extraction.sample_patch(
        np.float32(100 * mask[..., None]), mask, np.array([foreground_index]), config, rng
    )
    assert mask_patch.shape == config.patch
    assert mask_patch.sum() == 1
    assert image_patch.argmax() == mask_patch.argmax()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(21, 13, 30), (5, 16, 9)])
def test_sliding_window_matches_monai(shape):
    import monai
    import torch

    rng = np.random.default_rng(0)
    window_shape = (8, 12, 12)
    image = rng.standard_normal((*shape, 3), np.float32)
    # Each position in a window has its own gain, so a misplaced window changes the result.
    gains = rng.standard_normal((*window_shape, 3), np.float32)
    actual = compute_window_scores(lambda patch: patch * gains, image, window_shape, 0.5)
    expected = monai.inferers.sliding_window_inference(
        torch.tensor(image).movedim(-1, 0)[None],
        window_shape,
        sw_batch_size=1,
        predictor=lambda patch: patch * torch.tensor(gains).movedim(-1, 0),
        overlap=0.5,
        mode="gaussian",
    )
    np.testing.assert_allclose(actual, expected[0].movedim(0, -1), atol=1e-5)
