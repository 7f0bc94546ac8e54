"""The order of examples. Stored runs depend on the pinned values, so those must never change."""

import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossbeam.data.sampler import MixtureSampler, create_example_rng, permute_index

WEIGHTS = st.lists(st.sampled_from([0, 0.1, 0.25, 1, 3, 7.5]), min_size=3, max_size=3).filter(any)
SOURCE_SIZES = [7, 12, 30]


def sample_indices(seed, size, positions):
    """Returns the example index at each of `positions`, for a single source."""
    sampler = MixtureSampler(seed, [size], [(0, [1])])
    return [sampler[position][1] for position in positions]


def sample_two_phases(first_weights, second_weights, switch_position):
    """Returns the draws up to 200 positions after the start of the second phase."""
    phases = [(0, first_weights), (switch_position, second_weights)]
    sampler = MixtureSampler(0, SOURCE_SIZES, phases)
    return [sampler[position] for position in range(switch_position + 200)]


def test_order_of_small_source_is_pinned():
    assert sample_indices(0, 10, range(14)) == [8, 1, 5, 9, 0, 4, 2, 7, 3, 6, 4, 0, 1, 5]


def test_order_of_large_source_is_pinned():
    actual = sample_indices(7, 10**6, [0, 1, 2, 10**6, 10**12])
    assert actual == [412195, 465743, 846035, 285988, 559437]


def test_order_of_mixture_is_pinned():
    sampler = MixtureSampler(1, [5, 70_000], [(0, [1, 2]), (4, [3, 1])])
    expected = [(1, 52805), (1, 20536), (0, 0), (1, 49817), (1, 4390), (0, 1), (0, 2), (0, 3)]
    assert [sampler[position] for position in range(8)] == expected


def test_example_rng_is_pinned():
    assert create_example_rng(3, 11).integers(1000, size=3).tolist() == [796, 980, 963]


@given(st.integers(0, 2**63), st.integers(1, 300), st.integers(0, 10**9))
def test_epoch_contains_every_example_once(seed, size, epoch):
    positions = range(epoch * size, (epoch + 1) * size)
    assert sorted(sample_indices(seed, size, positions)) == list(range(size))


@pytest.mark.parametrize("size", [4095, 4096, 4097, 65_536, 65_537, 65_538, 2**17 + 1, 2**18 + 1])
def test_permutation_is_bijective_near_powers_of_two(size):
    assert {permute_index(index, size, 3) for index in range(size)} == set(range(size))


def test_each_seed_and_epoch_has_a_distinct_order():
    orders = {
        tuple(sample_indices(seed, 50, range(50 * epoch, 50 * (epoch + 1))))
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(orders) == 9


@given(WEIGHTS, WEIGHTS, st.integers(1, 200))
def test_each_phase_follows_its_weights(first_weights, second_weights, switch_position):
    draws = sample_two_phases(first_weights, second_weights, switch_position)
    phases = [(first_weights, draws[:switch_position]), (second_weights, draws[switch_position:])]
    for weights, phase_draws in phases:
        counts = collections.Counter(source_index for source_index, _ in phase_draws)
        for source_index, weight in enumerate(weights):
            expected_count = len(phase_draws) * weight / sum(weights)
            tolerance = 2 if weight else 0
            assert abs(counts[source_index] - expected_count) <= tolerance


@given(WEIGHTS, WEIGHTS, st.integers(1, 200))
def test_epochs_of_each_source_continue_across_phases(
    first_weights, second_weights, switch_position
):
    draws = sample_two_phases(first_weights, second_weights, switch_position)
    for source_index, size in enumerate(SOURCE_SIZES):
        indices = [index for drawn_source, index in draws if drawn_source == source_index]
        for start in range(0, len(indices), size):
            epoch = indices[start : start + size]
            assert len(set(epoch)) == len(epoch)
