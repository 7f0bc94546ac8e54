"""Finds the added tokens whose embedding rows a pretrained model never trained.

A base model often reserves tokens for a later chat template. Their rows are zero, or the table's
mean, or almost equal to each other, so no change to the layers can distinguish those tokens.

N counts the added tokens, S the sampled ordinary tokens, R the reference rows, and W the columns.
"""

import math
from collections.abc import Collection, Iterable

import numpy as np

from crossbeam.interop.hf.checkpoint import HfCheckpoint, TensorInfo

# Distances are in units of the ordinary rows' median distance from their mean. SmolLM2-135M's chat
# tokens are 0.03 from its unused tokens in the base model, and 0.17 after instruction tuning.
MAX_DISTANCE_TO_ROW = 0.08
# To zero or to the mean, which is only estimated from a sample.
MAX_DISTANCE_TO_CONSTANT = 0.25
SAMPLE_RANGES = 8
SAMPLE_RANGE_ROWS = 64
MAX_REFERENCE_ROWS = 256
MAX_COLUMNS = 256


def find_untrained_tokens(
    checkpoint: HfCheckpoint, tables: Iterable[TensorInfo], added_ids: Collection[int]
) -> list[int]:
    """Returns the sorted `added_ids` whose row is untrained in any of the embedding `tables`."""
    untrained_ids: set[int] = set()
    for table in tables:
        if len(table.shape) != 2:  # `safetensors_import` reports the wrong shape.
            continue
        token_ids = sorted(token for token in added_ids if token < table.shape[0])
        sample_ids = sorted(_select_sample_rows(table.shape[0]) - set(token_ids))
        if not token_ids or not sample_ids:
            continue
        stride = math.ceil(table.shape[1] / MAX_COLUMNS)
        rows_NxW = checkpoint.read_rows(table, token_ids)[:, ::stride]
        sample_SxW = checkpoint.read_rows(table, sample_ids)[:, ::stride]
        is_untrained_N = _compute_untrained_mask(rows_NxW, sample_SxW)
        untrained_ids.update(np.array(token_ids)[is_untrained_N].tolist())
    return sorted(untrained_ids)


def _select_sample_rows(row_count: int) -> set[int]:
    """Returns evenly spaced ranges of rows. The last range includes any padding rows."""
    starts = np.linspace(0, max(0, row_count - SAMPLE_RANGE_ROWS), SAMPLE_RANGES).astype(int)
    return {
        row for start in starts for row in range(start, min(row_count, start + SAMPLE_RANGE_ROWS))
    }


def _compute_untrained_mask(rows_NxW: np.ndarray, sample_SxW: np.ndarray) -> np.ndarray:
    """Returns whether each row is near zero, the mean, an ordinary row or another added row."""
    mean_W = sample_SxW.mean(0)
    unit_distance = np.median(np.linalg.norm(sample_SxW - mean_W, axis=1))
    constants = np.stack([np.zeros_like(mean_W), mean_W])
    is_constant_N = (
        _compute_distances(rows_NxW, constants).min(1) <= MAX_DISTANCE_TO_CONSTANT * unit_distance
    )
    to_sample_N = _compute_distances(rows_NxW, sample_SxW).min(1)

    # Comparing all pairs would be quadratic, so only neighbours and a fixed subset are compared.
    subset = np.arange(0, len(rows_NxW), math.ceil(len(rows_NxW) / MAX_REFERENCE_ROWS))
    to_subset_NxR = _compute_distances(rows_NxW, rows_NxW[subset])
    to_subset_NxR[subset, np.arange(len(subset))] = np.inf
    neighbour_distances = np.linalg.norm(np.diff(rows_NxW, axis=0), axis=1)
    to_previous_N = np.concatenate([[np.inf], neighbour_distances])
    to_next_N = np.concatenate([neighbour_distances, [np.inf]])
    nearest_N = np.min([to_sample_N, to_subset_NxR.min(1), to_previous_N, to_next_N], axis=0)
    return is_constant_N | (nearest_N <= MAX_DISTANCE_TO_ROW * unit_distance)


def _compute_distances(first_NxW: np.ndarray, second_RxW: np.ndarray) -> np.ndarray:
    """Returns the NxR matrix of Euclidean distances between rows."""
    squares_NxR = (first_NxW**2).sum(1)[:, None] + (second_RxW**2).sum(1)
    return np.sqrt(np.maximum(squares_NxR - 2 * first_NxW @ second_RxW.T, 0))
