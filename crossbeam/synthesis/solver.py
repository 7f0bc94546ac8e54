"""Finds a program for a task, by assembly and then by search."""

import dataclasses
from typing import NamedTuple

import numpy as np

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.data import sampler
from crossbeam.errors import Error
from crossbeam.synthesis.enumeration import search_by_enumeration
from crossbeam.synthesis.language import AssemblyResult, Language, Task
from crossbeam.synthesis.policy import Policy
from crossbeam.synthesis.policy_search import search_with_policy
from crossbeam.synthesis.pool import Pool

INITIAL_EXAMPLE_COUNT = 8  # A later example joins the search only once a program fails on it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchConfig(ComponentConfig):
    """The settings of the search for one task."""

    budget: int = from_setting("search.budget")
    method: str = from_setting("search.method")
    seed: int = from_setting("seed")


class SearchResult(NamedTuple):
    """The text of a program, or "" if none was reached, and the number of candidates executed."""

    program: str
    candidate_count: int


@dataclasses.dataclass(frozen=True)
class Solver:
    """Solves tasks in `language`. The result is a pure function of the task and these fields."""

    language: Language
    policy: Policy
    config: SearchConfig

    def solve(self, task: Task) -> SearchResult:
        """Returns a program whose text is consistent with every example, within the budget.

        It searches on a subset of the examples, and adds a counterexample after each failure.
        """
        rng = sampler.create_example_rng(self.config.seed, task.inputs, task.outputs)
        all_indices = range(len(task.outputs))
        indices = set(all_indices[:INITIAL_EXAMPLE_COUNT])
        total_count = 0
        while True:
            # An output becomes a constant of the search only if two examples share it.
            for output in {task.outputs[index] for index in indices}:
                indices.update(
                    [index for index in all_indices if task.outputs[index] == output][:2]
                )
            subtask = task.select_examples(sorted(indices))
            program, count = self._search(subtask, self.config.budget - total_count, rng)
            total_count += count
            counterexample = self._find_counterexample(program, task) if program else None
            if counterexample is None:
                return SearchResult(program, total_count)
            if counterexample in indices:
                raise Error(
                    f"the text of {program} evaluates differently from the search's expression; "
                    "check that the language's constants are Python literals"
                )
            indices.add(counterexample)

    def _find_counterexample(self, program: str, task: Task) -> int | None:
        for index in range(len(task.outputs)):
            if not self.language.is_consistent(program, task, index):
                return index
        return None

    def _search(self, task: Task, budget: int, rng: np.random.Generator) -> SearchResult:
        """Returns the smaller of the assembled and the searched program, within `budget`."""
        pool = Pool(self.language, task)
        assembled = AssemblyResult()
        if self.config.method == "auto":
            assembled = self.language.assemble(task, budget // 3)
        if assembled.program and not assembled.weight:
            return SearchResult(assembled.program, assembled.candidate_count)

        # With an assembled program, the search only looks briefly for a smaller one.
        search_budget = budget // 5 if assembled.program else budget - assembled.candidate_count
        if self.config.method == "enumeration":
            search_by_enumeration(pool, search_budget)
        else:
            search_with_policy(pool, search_budget, self.policy, rng)
        program = assembled.program
        if pool.solution and (not program or pool.solution.weight < assembled.weight):
            program = str(pool.solution)
        return SearchResult(program, assembled.candidate_count + pool.candidate_count)
