"""The values that a search has reached, with one minimal expression for each distinct result.

A value is an expression with its result on each example. Its weight is its node count.
"""

from collections.abc import Sequence

from crossbeam.synthesis.language import Language, Operation, Results, Task, Value


class Pool:
    """Starts with a task's inputs and constants, and grows as candidates are executed.

    Attributes:
        values: The distinct values, in order of discovery.
        index_by_key: The index in `values` of each `Value.key`.
        changed_indices: The indices that were added or replaced. The consumer removes them.
        candidate_count: The number of executed candidates, including failures and duplicates.
    """

    def __init__(self, language: Language, task: Task) -> None:
        self.language = language
        self.task = task
        self.values: list[Value] = []
        self.index_by_key: dict[tuple[type, Results], int] = {}
        self.changed_indices: list[int] = []
        self.candidate_count = 0
        for variable in task.inputs:
            self.add(variable)
        for constant in language.constants(task):
            self.add(Value((constant,) * len(task.outputs)))

    def add(self, value: Value) -> None:
        """Keeps `value` if its results are new, or if its weight is the lowest yet for them."""
        index = self.index_by_key.setdefault(value.key, len(self.values))
        if index == len(self.values):
            self.values.append(value)
        elif value.weight < self.values[index].weight:
            self.values[index] = value
        else:
            return
        self.changed_indices.append(index)

    def execute(self, operation: Operation, arguments: Sequence[Value]) -> None:
        """Applies `operation` as one candidate, and adds the value if it succeeds."""
        self.candidate_count += 1
        if value := self.language.apply(operation, arguments):
            self.add(value)

    @property
    def solution(self) -> Value | None:
        """The value whose results are the task's outputs, if it has been reached."""
        index = self.index_by_key.get((type(self.task.outputs[0]), self.task.outputs))
        return None if index is None else self.values[index]
