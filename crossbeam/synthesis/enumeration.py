"""Bottom-up enumeration of programs in order of weight: the baseline search, with no policy.

A value is an expression with its result on each example. Its weight is its node count.
"""

import collections
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence

from crossbeam.synthesis.language import Operation, Value
from crossbeam.synthesis.pool import Pool

MAX_WEIGHT = 30


def iter_candidates(
    pool: Pool, max_weight: int, rng: random.Random | None = None
) -> Iterator[tuple[Operation, Sequence[Value]]]:
    """Yields operations with their arguments, in order of the resulting weight.

    Args:
        pool: The source of arguments. The caller executes each candidate before taking the next.
        max_weight: The weight of the last candidates.
        rng: If set, only three random candidates are yielded for each operation and weight.
    """
    for weight in range(2, max_weight + 1):
        values_by_type_and_weight = collections.defaultdict(list)
        for value in pool.values:
            values_by_type_and_weight[value.key[0], value.weight].append(value)
        for operation in pool.language.operations:
            options = _list_argument_options(operation, weight - 1, values_by_type_and_weight)
            if rng is None:
                for argument_pools in options:
                    for arguments in itertools.product(*argument_pools):
                        yield operation, arguments
            elif options:
                for argument_pools in rng.choices(options, k=3):
                    yield operation, [rng.choice(values) for values in argument_pools]


def _list_argument_options(
    operation: Operation,
    total_weight: int,
    values_by_type_and_weight: Mapping[tuple[type, int], list[Value]],
) -> list[list[list[Value]]]:
    """Returns, for each feasible split of `total_weight`, the values that fit each argument."""
    options = []
    for boundaries in itertools.combinations(range(1, total_weight), len(operation.takes) - 1):
        weights = [end - start for start, end in itertools.pairwise([0, *boundaries, total_weight])]
        keys = zip(operation.takes, weights, strict=True)
        argument_pools = [values_by_type_and_weight[key] for key in keys]
        if all(argument_pools):
            options.append(argument_pools)
    return options


def search_by_enumeration(pool: Pool, budget: int) -> None:
    """Executes candidates until `pool` has a solution, or `budget` candidates have run."""
    for operation, arguments in itertools.islice(iter_candidates(pool, MAX_WEIGHT), budget):
        if pool.solution:
            return
        pool.execute(operation, arguments)
