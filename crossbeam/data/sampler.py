"""Maps each position in a run's stream of examples to a source and an index, in constant time.

Stored runs resume in this order, so no change to this module may alter it.
"""

import bisect
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

# Grain permutes at least this many indices, and retries until the result is in range.
_MIN_GRAIN_PERMUTATION_SIZE = 2**16
# Below this size, those retries cost more than computing the permutation of a full epoch.
_MIN_LAZY_PERMUTATION_SIZE = 2**12
_CIPHER_ROUNDS = 4


def derive_seed(*parts: object) -> int:
    """Returns a 128-bit seed that is a hash of `parts`.

    Hashing makes the seeds of consecutive runs, epochs or positions statistically independent.
    """
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:16], "little")


def create_example_rng(seed: int, *position: object) -> np.random.Generator:
    """Returns the random generator for the example at `position` in a run with this `seed`."""
    return np.random.Generator(np.random.Philox(key=derive_seed(seed, "example", *position)))


def permute_index(index: int, size: int, seed: int) -> int:
    """Returns element `index` of the pseudorandom permutation of `range(size)` for `seed`."""
    seed %= 2**32
    if size < _MIN_LAZY_PERMUTATION_SIZE:
        return _compute_permutation(size, seed)[index]
    # If the largest index is a power of two, Grain's cipher is one bit too narrow and repeats an
    # index. In that case, permute one extra index and skip it.
    max_index = size if (size - 1).bit_count() == 1 else size - 1
    index_shuffle = _import_index_shuffle()
    permuted_index = index_shuffle(index, max_index, seed, _CIPHER_ROUNDS)
    while permuted_index == size:
        permuted_index = index_shuffle(permuted_index, max_index, seed, _CIPHER_ROUNDS)
    return permuted_index


class MixtureSampler:
    """Interleaves sources in proportion to their weights, and reshuffles each at every epoch.

    Each source has its own epochs. The sampler has no state: it is indexed by position.

    >>> sampler = MixtureSampler(seed=0, sizes=[3], phases=[(0, [1])])
    >>> sorted(sampler[position] for position in range(3))
    [(0, 0), (0, 1), (0, 2)]
    """

    def __init__(
        self, seed: int, sizes: Sequence[int], phases: Sequence[tuple[int, Sequence[float]]]
    ) -> None:
        """Precomputes the number of draws from each source before each phase.

        Args:
            seed: The run's seed.
            sizes: The number of examples in each source.
            phases: (first position, weight of each source) pairs, in ascending order from
                position 0. Sources beyond the end of a phase's weights have weight 0.
        """
        self._seed = seed
        self._sizes = sizes
        self._phase_starts: list[int] = []
        self._phase_weights: list[list[int]] = []
        self._draws_before_phase: list[list[int]] = []
        source_count = max(len(sizes), *(len(weights) for _, weights in phases))
        for start, weights in phases:
            if self._phase_starts:
                self._draws_before_phase.append(self._count_draws(start, phase=-1))
            else:
                self._draws_before_phase.append([0] * source_count)
            padding = [0] * (source_count - len(weights))
            self._phase_weights.append(_scale_to_integers(weights) + padding)
            self._phase_starts.append(start)

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Returns the source index and the example index that are drawn at `position`."""
        phase = self._find_phase(position)
        draws_before = self._count_draws(position, phase)
        draws_after = self._count_draws(position + 1, phase)
        source_index = next(i for i, count in enumerate(draws_before) if draws_after[i] > count)
        size = self._sizes[source_index]
        epoch, index_in_epoch = divmod(draws_before[source_index], size)
        epoch_seed = _derive_epoch_seed(self._seed, source_index, epoch)
        return source_index, permute_index(index_in_epoch, size, epoch_seed)

    def count_draws_before(self, position: int) -> list[int]:
        """Returns the number of examples that are drawn from each source before `position`."""
        return self._count_draws(position, self._find_phase(position))

    def _find_phase(self, position: int) -> int:
        return bisect.bisect_right(self._phase_starts, position) - 1

    def _count_draws(self, position: int, phase: int) -> list[int]:
        """Returns each source's draws before `position`, if `phase` lasts until then."""
        position_in_phase = position - self._phase_starts[phase]
        draws_in_phase = _apportion_draws(position_in_phase, self._phase_weights[phase])
        pairs = zip(self._draws_before_phase[phase], draws_in_phase, strict=True)
        return [earlier_count + phase_count for earlier_count, phase_count in pairs]


def _scale_to_integers(weights: Sequence[float]) -> list[int]:
    """Returns integers with the exact ratios of the decimal representations of `weights`."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]


def _apportion_draws(draw_count: int, weights: Sequence[int]) -> list[int]:
    """Divides `draw_count` by `weights`, such that one more draw increments exactly one result."""
    source_counts = []
    remaining_count = draw_count
    remaining_weight = sum(weights)
    for weight in weights:
        source_count = remaining_count * weight // remaining_weight if weight else 0
        source_counts.append(source_count)
        remaining_count -= source_count
        remaining_weight -= weight
    return source_counts


@functools.lru_cache(maxsize=256, typed=True)
def _derive_epoch_seed(seed: int, source_index: int, epoch: int) -> int:
    return derive_seed(seed, source_index, epoch)


@functools.lru_cache(maxsize=64)
def _compute_permutation(size: int, seed: int) -> list[int]:
    """Returns `range(size)`, sorted by each index's image under Grain's smallest permutation."""
    index_shuffle = _import_index_shuffle()
    max_index = _MIN_GRAIN_PERMUTATION_SIZE - 1
    return sorted(range(size), key=lambda i: index_shuffle(i, max_index, seed, _CIPHER_ROUNDS))


@functools.cache
def _import_index_shuffle() -> Callable[[int, int, int, int], int]:
    """Imports Grain lazily: it imports Orbax, which is slow and which `launch` does not need."""
    from grain.experimental import index_shuffle

    return index_shuffle
