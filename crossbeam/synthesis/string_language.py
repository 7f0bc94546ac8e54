"""The built-in synthesis language: spreadsheet formulas on text."""

import difflib
import itertools
import random
from collections.abc import Callable, Sequence

from crossbeam.synthesis import (
    assembly,
    extended_operations,
    formula_grammar,
    random_columns,
    spreadsheet_operations,
)
from crossbeam.synthesis.language import AssemblyResult, Language, Result, Results, Task, Value
from crossbeam.synthesis.string_predicates import StringPredicates

SIZE_LIMIT = 100  # The exclusive bound on a string's length and on a number's magnitude.


class StringLanguage(Language):
    """Strings, integers and Booleans, with the operations that docs/synthesis.md lists."""

    operations = spreadsheet_operations.OPERATIONS
    types = (str, int, bool)
    width = 96
    assembly_operations = extended_operations.OPERATIONS
    conditional_name = "If"

    def assemble(self, task: Task, budget: int) -> AssemblyResult:
        # An assembled formula may use any built-in operation, which a subclass may have removed.
        if self.operations is not spreadsheet_operations.OPERATIONS:
            return AssemblyResult()
        return assembly.assemble_formula(task, budget)

    def allows(self, results: Results) -> bool:
        if isinstance(results[0], str):
            return max(map(len, results)) < SIZE_LIMIT
        return bool(max(map(abs, results)) < SIZE_LIMIT)

    def constants(self, task: Task) -> Sequence[Result]:
        """Returns small numbers, the task's punctuation, and substrings that two cells share."""
        columns = [task.outputs, *(variable.results for variable in task.inputs)]
        punctuation = {char for column in columns for char in "".join(column) if not char.isalnum()}
        common_substrings = set()
        for column in columns:
            for first, second in itertools.combinations(column, 2):
                matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
                start, _, size = matcher.find_longest_match()
                if size > 1:
                    common_substrings.add(first[start : start + size])
        return ["", 0, 1, 2, 3, 99, *sorted(punctuation), *sorted(common_substrings)]

    def predicates(
        self, inputs: Sequence[Result], output: Result
    ) -> Callable[[Result], Sequence[bool]]:
        predicates = StringPredicates(inputs, output)
        function_by_type: dict[type, Callable[[Result], list[bool]]] = {
            str: predicates.evaluate_string,
            int: predicates.evaluate_integer,
            bool: predicates.evaluate_boolean,
        }
        return lambda result: function_by_type[type(result)](result)

    def random_inputs(self, rng: random.Random) -> tuple[Value, ...]:
        return random_columns.sample_inputs(rng)

    def random_program(self, inputs: Sequence[Value], rng: random.Random) -> Value | None:
        return formula_grammar.FormulaSampler(self, inputs, rng).sample_formula()
