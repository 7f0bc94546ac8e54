"""Extracts patches from a volume: random ones for training, and sliding windows for inference.

X, Y and Z are the spatial axes, C is channels and K is classes.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from crossbeam.config.component import ComponentConfig, from_setting

# These are the augmentations of MLPerf's 3D U-Net.
FLIP_PROBABILITY = 1 / 3  # For each axis.
BRIGHTNESS_PROBABILITY = 0.1
BRIGHTNESS_RANGE = (0.7, 1.3)
NOISE_PROBABILITY = 0.1
MAX_NOISE_STD = 0.1
# The number of leading axes that each value of `data.flip` may mirror.
FLIP_AXIS_COUNTS = {"none": 0, "sideways": 1, "all": 3}
MIN_WINDOW_WEIGHT = 1e-3


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchSamplingConfig(ComponentConfig):
    """The patch size, the fraction of patches that contain foreground, and the axes to flip."""

    patch: tuple[int, ...] = from_setting("data.patch")
    foreground: float = from_setting("data.foreground")
    flip: str = from_setting("data.flip")


def extract_patch(volume: np.ndarray, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Returns a copy of the box of `size` at `corner`, zero-padded where it exceeds `volume`."""
    slices = []
    padding = []
    for start, side, extent in zip(corner, size, volume.shape, strict=False):
        slices.append(slice(max(0, start), start + side))
        padding.append((max(0, -start), max(0, start + side - extent)))
    channel_padding = [(0, 0)] * (volume.ndim - 3)
    return np.pad(volume[tuple(slices)], padding + channel_padding)


def sample_patch(
    image_XxYxZxC: np.ndarray,
    mask_XxYxZ: np.ndarray,
    foreground_indices: np.ndarray,
    config: PatchSamplingConfig,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a random patch of the image and of the mask, with flips, brightness and noise.

    Args:
        image_XxYxZxC: A preprocessed volume.
        mask_XxYxZ: Its labels.
        foreground_indices: Flat indices of labelled voxels. With probability `config.foreground`,
            the patch is centred near one of them.
        config: The patch size and the augmentation.
        rng: The example's random generator.
    """
    size = np.array(config.patch)
    # Along an axis on which the volume is smaller than the patch, the corner is negative.
    margin = mask_XxYxZ.shape - size
    min_corner = np.minimum(0, margin)
    max_corner = np.maximum(0, margin)
    corner = rng.integers(min_corner, max_corner, endpoint=True)
    if rng.random() < config.foreground and len(foreground_indices) > 0:
        centre = np.unravel_index(rng.choice(foreground_indices), mask_XxYxZ.shape)
        jitter = rng.integers(-(size // 4), size // 4 + 1)
        corner = np.clip(centre - size // 2 + jitter, min_corner, max_corner)

    is_flipped = rng.random(FLIP_AXIS_COUNTS[config.flip]) < FLIP_PROBABILITY
    flip_axes = tuple(np.flatnonzero(is_flipped).tolist())
    image_patch = np.flip(extract_patch(image_XxYxZxC, corner.tolist(), config.patch), flip_axes)
    mask_patch = np.flip(extract_patch(mask_XxYxZ, corner.tolist(), config.patch), flip_axes)

    if rng.random() < BRIGHTNESS_PROBABILITY:
        image_patch *= rng.uniform(*BRIGHTNESS_RANGE)
    if rng.random() < NOISE_PROBABILITY:
        noise_std = rng.uniform(0, MAX_NOISE_STD)
        image_patch += noise_std * rng.standard_normal(image_patch.shape, np.float32)
    return image_patch, mask_patch


def compute_sliding_window_scores(
    score_patch: Callable[[np.ndarray], np.ndarray],
    image_XxYxZxC: np.ndarray,
    size: Sequence[int],
    overlap: float,
) -> Iterator[np.ndarray]:
    """Scores overlapping windows, and averages the scores with Gaussian weights as MONAI does.

    Args:
        score_patch: Maps a patch of the image to its scores, with classes last.
        image_XxYxZxC: A preprocessed volume.
        size: The shape of a window.
        overlap: The fraction of each side that adjacent windows share.

    Yields:
        Consecutive slabs along X of the XxYxZxK scores, so that the scores of the entire volume
        are never in memory at once.
    """
    x_extent, y_extent, z_extent = image_XxYxZxC.shape[:3]
    x_starts = _compute_window_starts(x_extent, size[0], overlap)
    y_starts = _compute_window_starts(y_extent, size[1], overlap)
    z_starts = _compute_window_starts(z_extent, size[2], overlap)
    # These are nonzero only if a window is larger than the volume.
    y_padding = -y_starts[0]
    z_padding = -z_starts[0]
    weights_XxYxZx1 = _compute_gaussian_weights(size)[..., None]
    # One window deep along X. Its last axis has the K sums of weighted scores, then of weights.
    sums = None
    for x, next_x in itertools.pairwise([*x_starts, x_extent]):
        for y, z in itertools.product(y_starts, z_starts):
            scores = np.asarray(score_patch(extract_patch(image_XxYxZxC, (x, y, z), size)))
            if sums is None:
                shape = (size[0], max(y_extent, size[1]), max(z_extent, size[2]))
                sums = np.zeros((*shape, scores.shape[-1] + 1), np.float32)
            y_slice = slice(y + y_padding, y + y_padding + size[1])
            z_slice = slice(z + z_padding, z + z_padding + size[2])
            window_sums = sums[:, y_slice, z_slice]
            window_sums[..., :-1] += weights_XxYxZx1 * scores
            window_sums[..., -1:] += weights_XxYxZx1
        assert sums is not None
        # No later window reaches the planes before `next_x`, so their sums are final.
        final_count = next_x - x
        slab = sums[
            max(0, -x) : final_count,
            y_padding : y_padding + y_extent,
            z_padding : z_padding + z_extent,
        ]
        yield slab[..., :-1] / slab[..., -1:]
        sums[:-final_count] = sums[final_count:]
        sums[-final_count:] = 0


def _compute_window_starts(extent: int, side: int, overlap: float) -> list[int]:
    """Returns the offsets of the windows along one axis. An oversized window is centred."""
    last_start = extent - side
    if last_start <= 0:
        return [-((side - extent) // 2)]
    stride = max(1, int(side * (1 - overlap)))
    return [*range(0, last_start, stride), last_start]


def _compute_gaussian_weights(size: Sequence[int]) -> np.ndarray:
    """Returns a Gaussian over a window, whose standard deviation is an eighth of each side."""
    axis_weights = [
        np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2) for side in size
    ]
    weights = np.einsum("i,j,k->ijk", *axis_weights)
    return np.maximum(weights, MIN_WINDOW_WEIGHT).astype(np.float32)
