"""Builds on-policy training examples, by following each task's solution through a beam search."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from crossbeam.synthesis import enumeration
from crossbeam.synthesis.language import Language, Task, Value
from crossbeam.synthesis.policy import Policy, get_slot_ranges
from crossbeam.synthesis.policy_search import CandidateProposer, SearchState, pad_rows
from crossbeam.synthesis.pool import Pool
from crossbeam.synthesis.signatures import ValueFeatures
from crossbeam.synthesis.task_generation import trace_solution

POOL_CAPACITY = 768
MAX_STEPS = 12
SHORTLIST_SIZE = 16


class TrainingExample(TypedDict):
    """One task's final pool, and for each of `MAX_STEPS` steps the inputs of `compute_losses`."""

    features: ValueFeatures
    task_features: np.ndarray
    pool_sizes: np.ndarray
    slots: np.ndarray
    targets: np.ndarray


class _Rollout:
    """One task's search, and the steps of its solution that have not yet been recorded."""

    def __init__(self, language: Language, policy: Policy, task: Task) -> None:
        self.search = SearchState(Pool(language, task), policy, POOL_CAPACITY)
        self.remaining_steps: list[Value] = []
        if task.solution:
            self.remaining_steps = trace_solution(task.solution, self.search.pool) or []
        self._operations = language.operations
        self._slot_ranges = get_slot_ranges(language)
        self._max_arity = max(map(len, self._slot_ranges))
        self._rows: list[list[int]] = []

    def record_ready_steps(self) -> list[Value]:
        """Records and returns the remaining steps whose arguments are all in the pool."""
        index_by_key = self.search.pool.index_by_key
        ready_steps = [
            step
            for step in self.remaining_steps
            if all(argument.key in index_by_key for argument in step.arguments)
        ]
        for step in ready_steps:
            assert step.operation
            self.remaining_steps.remove(step)
            slots = self._slot_ranges[self._operations.index(step.operation)]
            targets = [index_by_key[argument.key] for argument in step.arguments]
            padding = [-1] * (self._max_arity - len(slots))
            self._rows.append([len(index_by_key), *slots, *padding, *targets, *padding])
        return ready_steps

    def build_example(self) -> TrainingExample:
        self.search.update_features()
        rows = np.array(self._rows, np.int32).reshape(-1, 1 + 2 * self._max_arity)
        rows = pad_rows(rows, MAX_STEPS)
        slots, targets = np.split(rows[:, 1:], 2, 1)
        return TrainingExample(
            features=self.search.features,
            task_features=self.search.task_features,
            pool_sizes=rows[:, 0],
            slots=slots,
            targets=targets,
        )


def collect_training_examples(
    language: Language, policy: Policy, tasks: Sequence[Task]
) -> list[TrainingExample]:
    """Runs a beam search on each task, and returns the arguments that it should have selected.

    A step of the solution is recorded in the first round whose pool has its arguments. After that
    round its value is added to the pool, whether or not the beam proposed it.
    """
    rollouts = [_Rollout(language, policy, task) for task in tasks]
    proposer = CandidateProposer(language, policy, [rollout.search for rollout in rollouts])
    while True:
        pending_values = []
        for rollout in rollouts:
            ready_steps = rollout.record_ready_steps()
            if not rollout.remaining_steps:  # No later step needs the last one's value.
                ready_steps = ready_steps[:-1]
            pending_values += [(rollout.search.pool, step) for step in ready_steps]
        active = [index for index, rollout in enumerate(rollouts) if rollout.remaining_steps]
        if not active:
            return [rollout.build_example() for rollout in rollouts]
        for pool, operation, arguments in proposer.iter_round(active, SHORTLIST_SIZE):
            # The rest of the capacity is reserved for the solution's values.
            if len(pool.values) < POOL_CAPACITY - enumeration.MAX_WEIGHT:
                pool.execute(operation, arguments)
        for pool, value in pending_values:
            pool.add(value)
