"""A custom language for the synthesizer: sums and products of integers."""

import operator
import random
from collections.abc import Callable, Sequence

import crossbeam
from crossbeam.synthesis.language import Language, Operation, Results, Task, Value, variables
from crossbeam.workloads.synthesis import Synthesis


class Arithmetic(Language):
    types = (int,)
    width = 5  # The number of predicates.
    operations = (
        Operation("Add", (int, int), operator.add),
        Operation("Minus", (int, int), operator.sub),
        Operation("Times", (int, int), operator.mul),
    )

    def allows(self, results: Results) -> bool:
        return max(map(abs, results)) < 10**6

    def constants(self, task: Task) -> Sequence[int]:
        return [1, 2, 10]

    def predicates(self, inputs: Sequence[int], output: int) -> Callable[[int], Sequence[bool]]:
        return lambda n: [
            n < 0,
            abs(n) < abs(output),
            abs(output - n) in inputs,
            n != 0 and output % n == 0,
            n != 0 and output / n in inputs,
        ]

    def random_inputs(self, rng: random.Random) -> tuple[Value, ...]:
        return variables([rng.choices(range(1, 30), k=3) for _ in range(rng.randint(1, 2))])


class ArithmeticSynthesis(Synthesis):
    language = Arithmetic()
    weights = (range(3, 6), range(6, 10))  # The solution sizes of two training sources.


def get_config() -> crossbeam.Config:
    config = crossbeam.get_config("synthesis")
    config.workload = ArithmeticSynthesis
    config.steps = 300
    config.search.budget = 2000
    config.data.weights = (1, 1)
    config.data.curriculum = ()
    return config
