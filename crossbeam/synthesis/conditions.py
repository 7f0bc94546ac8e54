"""Generates the Boolean tests of a task's inputs on which an assembled formula may branch."""

import itertools
import re
from collections.abc import Iterator, Sequence

from crossbeam.synthesis import decimal_operations
from crossbeam.synthesis.language import Value
from crossbeam.synthesis.partial_expressions import LETTER_PATTERN, apply_operation, find_delimiters

BASE_COST = 20
SHAPE_PATTERNS = [
    r"^\s*$",
    r"\d",
    LETTER_PATTERN,
    r"^\d",
    r"\d$",
    "^[A-Z]",
    "[A-Z]",
    "[a-z]",
    r"^\W",
    r"\W$",
    r"^\d{4}",
]


def generate_conditions(inputs: Sequence[Value]) -> list[Value]:
    """Returns the conditions that evaluate on every example, in order of increasing cost."""
    conditions = []
    for variable in inputs:
        for pattern, cost in _generate_patterns(variable.results).items():
            conditions.append(apply_operation(BASE_COST + cost, "RegexMatch", variable, pattern))
        for threshold in _iter_thresholds(variable.results):
            conditions.append(apply_operation(BASE_COST + 8, "AtLeast", variable, threshold))
    for first, second in itertools.permutations(inputs[:4], 2):
        conditions.append(apply_operation(BASE_COST, "Exact", first, second))
        conditions.append(apply_operation(BASE_COST, "Contains", first, second))
        if _is_numeric(first.results + second.results):
            conditions.append(apply_operation(BASE_COST, "AtLeast", first, second))
    conditions = [condition for condition in conditions if None not in condition.results]
    return sorted(conditions, key=lambda condition: condition.weight)


def _generate_patterns(texts: Sequence[str]) -> dict[str, int]:
    """Returns patterns for a shape, a delimiter count, a repeated word or a length, with costs."""
    costs = dict.fromkeys(SHAPE_PATTERNS, 2)
    for char in dict.fromkeys("".join(find_delimiters(texts))):
        escaped = char if char in " -" else re.escape(char)  # These two read better unescaped.
        costs[escaped] = 1
        max_count = min(6, max(text.count(char) for text in texts))
        for count in range(2, max_count + 1):
            costs[f"(?:{escaped}[^{escaped}]*){{{count}}}"] = 2 + count
    words = [word for text in texts for word in dict.fromkeys(re.findall(r"\w+", text))]
    costs |= {rf"\b{word}\b": 10 for word in words if words.count(word) > 1}
    costs |= {f".{{{length}}}": 20 for length in sorted(set(map(len, texts)))}
    return costs


def _is_numeric(texts: Sequence[str]) -> bool:
    """Returns whether each text is a number, with at most one symbol on either side."""
    return all(re.fullmatch(rf"\W?{decimal_operations.NUMBER_PATTERN}\W?", text) for text in texts)


def _iter_thresholds(texts: Sequence[str]) -> Iterator[str]:
    """Yields a round number between each two adjacent values of a numeric column."""
    if not _is_numeric(texts) or max(map(len, texts)) > decimal_operations.MAX_NUMBER_LENGTH:
        return
    numbers = sorted(set(map(decimal_operations.parse_number, texts)))
    for low, high in itertools.pairwise(numbers):
        yield decimal_operations.choose_threshold(low, high)
