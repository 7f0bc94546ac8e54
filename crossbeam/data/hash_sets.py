"""Set operations on large arrays of 64-bit hashes."""

import numpy as np


def compute_membership_mask(hashes: np.ndarray, other_hashes: np.ndarray) -> np.ndarray:
    """Returns `np.isin(hashes, other_hashes)`, but sorts only the shorter of the two arrays.

    >>> compute_membership_mask(np.array([5, 7, 9]), np.array([9, 1, 5, 2])).tolist()
    [True, False, True]
    """
    if len(other_hashes) > len(hashes):
        other_hashes = other_hashes[compute_membership_mask(other_hashes, hashes)]
    if not len(other_hashes):
        return np.zeros(len(hashes), bool)
    sorted_hashes = np.sort(other_hashes)
    candidates = sorted_hashes.take(sorted_hashes.searchsorted(hashes), mode="clip")
    return np.equal(candidates, hashes)
