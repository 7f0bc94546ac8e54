"""The expressions that assembly works with, which may fail on some examples.

They are `Value`s with two differences from a search's. A result is None where the expression fails.
The weight is a cost that is lower for what users more often intend: a delimited field before a
fixed position, and the first or last field before the third.
"""

import re
from collections.abc import Iterable

from crossbeam.synthesis import extended_operations, spreadsheet_operations
from crossbeam.synthesis.language import Result, Value

LETTER_PATTERN = r"[^\W\d_]"
# By name and arity.
OPERATIONS = {
    (operation.name, len(operation.takes)): operation
    for operation in [*spreadsheet_operations.OPERATIONS, *extended_operations.OPERATIONS]
}


def make_constant(literal: Result, example_count: int = 1, cost: int = 0) -> Value:
    return Value((literal,) * example_count, cost)


def apply_operation(cost: int, name: str, first: Value, *rest: Value | str | int) -> Value:
    """Applies the operation `name`. The result's weight is `cost` plus the arguments' weights."""
    arguments = [first]
    for argument in rest:
        if not isinstance(argument, Value):
            argument = make_constant(argument, len(first.results))
        arguments.append(argument)
    operation = OPERATIONS[name, len(arguments)]
    results: list[Result] = []
    for row in zip(*[argument.results for argument in arguments], strict=True):
        try:
            results.append(None if None in row else operation.function(*row))
        except ValueError:
            results.append(None)
    weight = cost + sum([argument.weight for argument in arguments])
    return Value(tuple(results), weight, operation, tuple(arguments))


def find_delimiters(texts: Iterable[str]) -> list[str]:
    """Returns the distinct short runs of punctuation and spaces, and then their characters."""
    runs = [run for text in texts for run in re.findall(r"[\W_]+", text)]
    short_runs = [run for run in runs if len(run) < 4]
    return list(dict.fromkeys([*short_runs, *"".join(runs)]))
