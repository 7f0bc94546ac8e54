"""Computes the policy's input features for a value: its property signature and its traits.

A value is an expression with its result on each example. Its weight is its node count.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from crossbeam.synthesis.language import Language, Result, Task, Value

MAX_ENCODED_WEIGHT = 24  # Greater weights share one embedding.


class ValueFeatures(NamedTuple):
    """The features of several values, with a row for each. The arrays are NumPy's or JAX's.

    Attributes:
        signatures: For each predicate, whether it is true on all examples; then whether on any.
        traits: Four category indices: the type, the root operation, the weight, and how the
            results vary with the outputs.
    """

    signatures: Any
    traits: Any


def get_trait_sizes(language: Language) -> list[int]:
    """Returns the number of categories of each trait."""
    return [len(language.types), len(language.operations) + 2, MAX_ENCODED_WEIGHT + 1, 12]


class FeatureExtractor:
    """Computes `ValueFeatures` relative to one task, caching the predicates of each result."""

    def __init__(self, language: Language, task: Task) -> None:
        self._language = language
        self._task = task
        self._distinct_output_count = len(set(task.outputs))
        # Category 0 is a constant, and 1 an input variable.
        self._operation_categories = {
            operation: index for index, operation in enumerate(language.operations, start=2)
        }
        self._predicates = [self._make_predicates(index) for index in range(len(task.outputs))]

    def __call__(self, values: Sequence[Value]) -> ValueFeatures:
        flags = b"".join(
            [
                predicates(result)
                for value in values
                for predicates, result in zip(self._predicates, value.results, strict=True)
            ]
        )
        shape = (len(values), len(self._predicates), self._language.width)
        is_true = np.frombuffer(flags, bool).reshape(shape)
        signatures = np.concatenate([is_true.all(1), is_true.any(1)], 1)
        traits = np.array(list(map(self._compute_traits, values)), np.int32).reshape(-1, 4)
        return ValueFeatures(signatures, traits)

    def compute_task_features(self) -> np.ndarray:
        """Returns the outputs' signature, followed by the mean of the inputs' signatures."""
        signatures = self([Value(self._task.outputs), *self._task.inputs]).signatures
        return np.concatenate([signatures[0], signatures[1:].mean(0)], dtype=np.float32)

    def _make_predicates(self, index: int) -> Callable[[Result], bytes]:
        """Returns a cached function from a result on example `index` to one byte a predicate."""
        inputs = list(self._task.get_input_row(index).values())
        predicates = self._language.predicates(inputs, self._task.outputs[index])
        width = self._language.width

        @functools.lru_cache(None, typed=True)
        def compute_flags(result: Result) -> bytes:
            return bytes(predicates(result)).ljust(width, b"\0")

        return compute_flags

    def _compute_traits(self, value: Value) -> tuple[int, int, int, int]:
        """Returns the categories of the value's type, root operation, weight and variation."""
        if value.operation:
            operation_category = self._operation_categories[value.operation]
        else:
            operation_category = 1 if value.name else 0
        return (
            self._language.types.index(type(value.results[0])),
            operation_category,
            min(value.weight, MAX_ENCODED_WEIGHT),
            self._compute_variation(value),
        )

    def _compute_variation(self, value: Value) -> int:
        """Returns one of 12 categories for how the results of `value` vary with the outputs."""
        outputs = self._task.outputs
        distinct_count = len(set(value.results))
        pair_count = len(set(zip(value.results, outputs, strict=True)))
        if distinct_count == 1:
            category = 0
        elif distinct_count < len(outputs):
            category = 4
        else:
            category = 8
        if pair_count == distinct_count:  # The result determines the output.
            category += 2
        if pair_count == self._distinct_output_count:  # The output determines the result.
            category += 1
        return category
