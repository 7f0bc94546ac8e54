"""Finds the cheapest concatenation of candidate expressions and constants that gives every output.

This is FlashFill's method (Gulwani, POPL 2011) as a shortest-path search, in which a state is the
length of the prefix of each output that has been produced. Examples that no single path fits are
partitioned by a condition on their inputs. Costs are as partial_expressions.py describes.
"""

import collections
import functools
import heapq
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence

from crossbeam.synthesis.candidate_expressions import CandidateGenerator
from crossbeam.synthesis.conditions import generate_conditions
from crossbeam.synthesis.extended_operations import MAX_CONCATENATED_PARTS
from crossbeam.synthesis.language import AssemblyResult, Task, Value
from crossbeam.synthesis.partial_expressions import OPERATIONS, make_constant

PART_COST = 5  # For each part of a concatenation.
CONSTANT_CHARACTER_COST = 8  # For each letter or digit of a constant.
WORD_SPLIT_COST = 6  # For a part that starts inside a word or a number.
EMPTY_RESULT_COST = 12  # For a part that is empty on some example.
# A formula whose expressions cost at most this on average is accepted without a search.
MAX_SIMPLE_COST = 22
# A branch that covers one example may cost at most this, or it could memorize any output.
MAX_SINGLE_EXAMPLE_COST = 70
COST_PER_WEIGHT = 5  # Converts a cost to the weight of a searched program.
MAX_STATES = 2000
MAX_CONDITIONS = 24

type ExampleIndices = tuple[int, ...]
type Texts = tuple[str, ...]  # One string for each of the examples under consideration.


def assemble_formula(task: Task, budget: int) -> AssemblyResult:
    """Returns the cheapest formula for `task` from at most `budget` candidate expressions."""
    generator = CandidateGenerator(task, budget)
    all_examples = tuple(range(len(task.outputs)))
    for is_last_stage in generator.iter_stages():
        assembler = _Assembler(task, generator.get_output_substrings())
        parts = assembler.find_path(all_examples)
        if parts and _is_simple(parts, len(all_examples), is_last_stage):
            return AssemblyResult(str(_concatenate(parts)), 0, generator.candidate_count)
    formula = assembler.find_formula(all_examples, depth=2)
    if formula is None:
        return AssemblyResult("", 0, generator.candidate_count)
    weight = min(formula.weight // COST_PER_WEIGHT, _count_nodes(formula))
    return AssemblyResult(str(formula), weight, generator.candidate_count)


def _is_simple(parts: Sequence[Value], example_count: int, is_last_stage: bool) -> bool:
    """Returns whether the concatenation of `parts` is plausible enough to accept at once."""
    costs = [part.weight for part in parts if not part.is_constant]
    # A single expression of the next stage may replace several of this one.
    max_count = 3 + example_count if is_last_stage else 1
    return 0 < len(costs) <= max_count and sum(costs) <= MAX_SIMPLE_COST * len(costs)


class _Assembler:
    """Searches for formulas for subsets of a task's examples, caching the result for each."""

    def __init__(self, task: Task, expressions: Sequence[Value]) -> None:
        self._task = task
        self._expressions = sorted(expressions, key=lambda value: value.weight)
        self.find_path = functools.cache(self._find_path)
        self.find_formula = functools.cache(self._find_formula)

    @functools.cached_property
    def _conditions(self) -> list[Value]:
        return generate_conditions(self._task.inputs)

    def _find_path(self, examples: ExampleIndices) -> list[Value] | None:
        """Returns the parts of the cheapest concatenation, by Dijkstra's algorithm, or None."""
        outputs = [self._task.outputs[index] for index in examples]
        expressions = self._index_expressions(examples, outputs)
        goal = tuple(map(len, outputs))
        tie_breaker = itertools.count(1)
        queue = [(0, 0, (0,) * len(outputs), list[Value]())]
        visited: set[tuple[int, ...]] = set()
        while queue and len(visited) < MAX_STATES:
            cost, _, offsets, parts = heapq.heappop(queue)
            if offsets == goal:
                return parts or [make_constant("")]
            if offsets in visited or len(parts) == MAX_CONCATENATED_PARTS:
                continue
            visited.add(offsets)
            cost += PART_COST
            if all(map(_is_inside_word, outputs, offsets)):
                cost += WORD_SPLIT_COST
            suffixes = [output[offset:] for output, offset in zip(outputs, offsets, strict=True)]
            for texts, part in _iter_next_parts(suffixes, expressions):
                next_offsets = tuple(
                    [offset + len(text) for offset, text in zip(offsets, texts, strict=True)]
                )
                if next_offsets not in visited:
                    entry = (cost + part.weight, next(tie_breaker), next_offsets, [*parts, part])
                    heapq.heappush(queue, entry)
        return None

    def _index_expressions(
        self, examples: ExampleIndices, outputs: Sequence[str]
    ) -> dict[str, dict[Texts, Value]]:
        """Returns the cheapest expressions that occur in all `outputs`, by their first result."""
        expressions: dict[str, dict[Texts, Value]] = collections.defaultdict(dict)
        for value in self._expressions:
            texts = tuple([value.results[index] for index in examples])
            if None not in texts and any(texts) and all(map(str.__contains__, outputs, texts)):
                expressions[texts[0]].setdefault(texts, value)
        return expressions

    def _find_formula(self, examples: ExampleIndices, depth: int) -> Value | None:
        """Returns the cheapest formula with up to `depth` nested conditionals, or None."""
        parts = self.find_path(examples)
        if parts and len(examples) == 1 and len(self._task.outputs) > 1:
            return self._accept_single_example(parts, examples[0])
        best = _concatenate(parts) if parts else None
        if not depth or len(self._task.outputs) < 3:
            return best
        partitions = itertools.islice(self._iter_partitions(examples), MAX_CONDITIONS)
        for condition, true_examples, false_examples in partitions:
            if_true = self.find_formula(true_examples, depth - 1)
            if not if_true:
                continue
            if_false = self.find_formula(false_examples, depth - 1)
            if not if_false:
                continue
            cost = condition.weight + if_true.weight + if_false.weight
            if best is None or cost < best.weight:
                best = Value((), cost, OPERATIONS["If", 3], (condition, if_true, if_false))
        return best

    def _accept_single_example(self, parts: Sequence[Value], index: int) -> Value | None:
        """Returns the branch for only the example at `index`, unless it memorizes the output."""
        formula = _concatenate(parts)
        has_blank_input = not all(value.results[index].strip() for value in self._task.inputs)
        constant_cost = sum(part.weight for part in parts if part.is_constant)
        is_cheap = (
            formula.weight <= MAX_SINGLE_EXAMPLE_COST and constant_cost <= CONSTANT_CHARACTER_COST
        )
        return formula if has_blank_input or is_cheap else None

    def _iter_partitions(
        self, examples: ExampleIndices
    ) -> Iterator[tuple[Value, ExampleIndices, ExampleIndices]]:
        """Yields the cheapest condition for each two-way partition of `examples`, and its sides."""
        seen: set[ExampleIndices] = {(), examples}
        for condition in self._conditions:
            true_examples = tuple(index for index in examples if condition.results[index])
            if true_examples not in seen:
                false_examples = tuple(index for index in examples if index not in true_examples)
                seen |= {true_examples, false_examples}
                yield condition, true_examples, false_examples


def _iter_next_parts(
    suffixes: list[str], expressions: Mapping[str, Mapping[Texts, Value]]
) -> Iterator[tuple[Texts, Value]]:
    """Yields each expression or constant whose results are prefixes of `suffixes`."""
    for length in range(len(suffixes[0]) + 1):
        for texts, value in expressions.get(suffixes[0][:length], {}).items():
            if all(map(str.startswith, suffixes, texts)):
                penalty = 0 if all(texts) else EMPTY_RESULT_COST
                yield texts, value._replace(weight=value.weight + penalty)
    for text in itertools.accumulate(os.path.commonprefix(suffixes)):
        character_count = sum(map(str.isalnum, text))
        if len(suffixes) > 1:  # A long text that several outputs share is no coincidence.
            character_count = min(character_count, 4)
        cost = CONSTANT_CHARACTER_COST * character_count
        yield (text,) * len(suffixes), make_constant(text, cost=cost)


def _count_nodes(formula: Value) -> int:
    """Returns the weight that the search would give `formula`, where any constant counts as 1."""
    return 1 + sum(map(_count_nodes, formula.arguments))


def _is_inside_word(text: str, offset: int) -> bool:
    if not 0 < offset < len(text):
        return False
    pair = text[offset - 1 : offset + 1]
    return pair.isdecimal() or (pair.isalpha() and pair[1].islower())


def _concatenate(parts: Sequence[Value]) -> Value:
    """Returns the formula that joins `parts`, with their total cost as its weight."""
    cost = sum(PART_COST + part.weight for part in parts)
    merged = _merge_date_fields(parts)
    if len(merged) == 1:
        return merged[0]._replace(weight=cost)
    return Value((), cost, OPERATIONS["Concatenate", len(merged)], tuple(merged))


def _merge_date_fields(parts: Sequence[Value]) -> list[Value]:
    """Merges fields of one date, and the constant between them, into one readable `Date` call."""
    merged: list[Value] = []
    for part in parts:
        if len(merged) > 1 and merged[-1].is_constant and _is_same_date(merged[-2], part):
            separator = merged.pop().results[0].replace("%", "%%")
        elif merged and _is_same_date(merged[-1], part):
            separator = ""
        else:
            merged.append(part)
            continue
        text, order, date_format = merged[-1].arguments
        joined_format = date_format.results[0] + separator + part.arguments[2].results[0]
        merged[-1] = merged[-1]._replace(arguments=(text, order, make_constant(joined_format)))
    return merged


def _is_same_date(first: Value, second: Value) -> bool:
    """Returns whether both are `Date` calls that parse the same text in the same order."""
    are_dates = first.operation == second.operation == OPERATIONS["Date", 3]
    return are_dates and first.arguments[:2] == second.arguments[:2]
