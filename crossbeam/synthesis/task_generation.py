"""Generates training tasks with known solutions.

A value is an expression with its result on each example. Its weight is its node count.
"""

import random
from dataclasses import dataclass

from crossbeam.data import sampler
from crossbeam.storage.content_hash import hash_json
from crossbeam.synthesis import enumeration
from crossbeam.synthesis.language import Language, Task, Value
from crossbeam.synthesis.pool import Pool

# The fraction of tasks whose solution is enumerated, if the language has `random_program`.
ENUMERATED_FRACTION = 0.15
MAX_ATTEMPTS = 10_000


def trace_solution(solution: Value, pool: Pool) -> list[Value] | None:
    """Returns the subexpressions of `solution` that `pool` lacks, arguments first.

    Returns None if `pool` lacks one of the solution's constants, so that it is unreachable.
    """
    steps: dict[object, Value] = {}

    def visit(value: Value) -> bool:
        """Adds the steps that build `value`, and returns whether it is reachable."""
        if value.key in pool.index_by_key or value.key in steps:
            return True
        if not (value.operation and all(map(visit, value.arguments))):
            return False
        steps.setdefault(value.key, value)
        return True

    return list(steps.values()) if visit(solution) else None


@dataclass
class GeneratedTaskSource:
    """A source of tasks, each a pure function of `split`, `weights` and its index.

    Attributes:
        language: The language of the solutions.
        weights: The allowed weights of a solution.
        task_count: The length of the source.
        split: A name, such as "train", that makes the tasks differ from other splits'.
    """

    language: Language
    weights: range
    task_count: int
    split: str

    @property
    def fingerprint(self) -> str:
        return hash_json([self.task_count, *(repr(self[index]) for index in range(8))])

    def __len__(self) -> int:
        return self.task_count

    def __getitem__(self, index: int) -> Task:
        language = self.language
        rng = random.Random(sampler.derive_seed(self.split, self.weights, index))
        has_grammar = type(language).random_program is not Language.random_program
        prefers_enumeration = rng.random() < ENUMERATED_FRACTION and self.weights.start <= 10
        for _ in range(MAX_ATTEMPTS):
            inputs = language.random_inputs(rng)
            if has_grammar and not prefers_enumeration:
                solution = language.random_program(inputs, rng)
            else:
                solution = _sample_enumerated(language, inputs, rng.choice(self.weights), rng)
            if not solution or solution.weight not in self.weights:
                continue
            if len(set(solution.results)) == 1:  # A constant would solve it.
                continue
            name = f"task {index + 1}, of weight {solution.weight}"
            task = Task(inputs, solution.results, name, solution)
            steps = trace_solution(solution, Pool(language, task))
            if steps and steps[-1] is solution:
                return task
        raise ValueError(
            f"{type(language).__name__} generated no program with a weight in {self.weights} "
            f"in {MAX_ATTEMPTS:,} attempts"
        )


def _sample_enumerated(
    language: Language, inputs: tuple[Value, ...], weight: int, rng: random.Random
) -> Value | None:
    """Returns a program of exactly `weight` from a randomly pruned enumeration, if there is one."""
    pool = Pool(language, Task(inputs, inputs[0].results))
    for operation, arguments in enumeration.iter_candidates(pool, weight, rng):
        pool.execute(operation, arguments)
    output_type = language.types[0]
    programs = [
        value for value in pool.values if value.weight == weight and value.key[0] is output_type
    ]
    return rng.choice(programs) if programs else None
