"""Generates short expressions whose results may be substrings of a task's outputs.

A step is a tuple of a cost, an operation's name, and the operation's arguments after the first.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator

from crossbeam.synthesis import candidate_steps, date_operations
from crossbeam.synthesis.candidate_steps import Step
from crossbeam.synthesis.decimal_operations import NUMBER_PATTERN, format_plain, parse_number
from crossbeam.synthesis.language import Results, Task, Value
from crossbeam.synthesis.partial_expressions import LETTER_PATTERN, apply_operation, find_delimiters

# Each list is ordered from the most to the least likely.
ROUNDING_UNITS = [
    "1",
    "10",
    "100",
    "1000",
    "5",
    "0.5",
    "0.1",
    "0.01",
    "0.25",
    "0.05",
    "50",
    "25",
    "20",
    "500",
]
SCALE_FACTORS = ["100", "0.01", "1000", "0.001", "0.000001", "10", "-1"]
PERIOD_MINUTES = [60, 30, 15, 10, 5, 120]
DATE_ORDERS = ["mdy", "dmy", "ymd", "m", "hm"]
CASE_OPERATIONS = ["Upper", "Lower", "Proper", "Sentence"]


class _BudgetExhaustedError(Exception):
    """Ends a stage of generation when the next candidate would exceed the budget."""


class CandidateGenerator:
    """Executes up to `budget` expressions on a task's inputs, and keeps the cheapest per result.

    Expressions and their costs are as partial_expressions.py describes.
    """

    def __init__(self, task: Task, budget: int) -> None:
        self.candidate_count = 0
        self._task = task
        self._budget = budget
        self._inputs = [variable._replace(weight=0) for variable in task.inputs]
        # Reversed, so that the first of two equal columns is the one that is kept.
        self._expressions: dict[Results, Value] = {
            variable.results: variable for variable in reversed(self._inputs)
        }
        self._lower_outputs = [output.lower() for output in task.outputs]
        self._output_tokens = [
            re.findall(rf"\d+|{LETTER_PATTERN}+", output) for output in self._lower_outputs
        ]
        self._replacements = ["", *find_delimiters(task.outputs)[:5]]
        if "X" in task.outputs[0]:  # The conventional mask for a hidden digit.
            self._replacements.append("X")
        self._number_formats = _infer_number_formats(task.outputs)
        self._first_level: list[Value] = []

    def get_output_substrings(self) -> list[Value]:
        """Returns the expressions whose result occurs in some example's output, ignoring case."""
        return [value for value in self._expressions.values() if self._is_in_any_output(value)]

    def iter_stages(self) -> Iterator[bool]:
        """Generates one level of expressions and then a second. Yields whether each is the last."""
        for is_last in False, True:
            with contextlib.suppress(_BudgetExhaustedError):
                if is_last:
                    self._generate_second_level()
                else:
                    self._generate_first_level()
                for value in self.get_output_substrings():
                    self._add_case_and_padding(value)
            yield is_last

    def _is_in_any_output(self, value: Value) -> bool:
        for result, output in zip(value.results, self._lower_outputs, strict=True):
            if result and result.lower() in output:
                return True
        return False

    def _execute(self, parent: Value, *steps: Step) -> list[Value]:
        """Applies each step to `parent`, and returns the expressions that are new or cheaper."""
        added = []
        for step in steps:
            if self.candidate_count == self._budget:
                raise _BudgetExhaustedError
            self.candidate_count += 1
            value = apply_operation(step[0], step[1], parent, *step[2:])
            existing = self._expressions.get(value.results)
            if any(value.results) and (existing is None or value.weight < existing.weight):
                self._expressions[value.results] = value
                added.append(value)
        return added

    def _generate_first_level(self) -> None:
        """Adds the expressions that are computed directly from the input variables."""
        for variable in self._inputs:
            values = self._add_text_operations(variable, max_slice_length=12)
            values += self._add_word_edits(variable)
            self._first_level += values
        for variable in self._inputs:
            self._add_dates(variable)
            self._add_numbers(variable)
        for first, second in itertools.permutations(self._inputs[:4], 2):
            self._add_arithmetic(first, second)
            self._first_level += self._execute(first, (14, "Substitute", second, ""))
            for word in candidate_steps.find_common_words(first.results):
                self._execute(first, (14, "Substitute", word, second))
            self._execute(first, (20, "Days", second, "mdy"), (20, "Days", second, "dmy"))

    def _generate_second_level(self) -> None:
        for parent in sorted(self._first_level, key=lambda value: value.weight):
            if self.candidate_count > 0.8 * self._budget:  # The rest is for case and padding.
                return
            if max(len(text or "") for text in parent.results) > 1:
                self._add_text_operations(parent, max_slice_length=4)

    def _add_text_operations(self, parent: Value, max_slice_length: int) -> list[Value]:
        texts = [text for text in parent.results if text is not None]
        max_slice_length = min(max_slice_length, max(map(len, texts)) - 1)
        return self._execute(
            parent,
            *candidate_steps.iter_extraction_steps(texts),
            *candidate_steps.iter_slice_steps(max_slice_length),
            *self._iter_output_token_steps(parent),
            (6, "Trim"),
            (6, "Proper"),
            *candidate_steps.iter_replacement_steps(texts, self._replacements),
            *[(22, "Reverse", delimiter) for delimiter in find_delimiters(texts)],
        )

    def _iter_output_token_steps(self, parent: Value) -> Iterator[Step]:
        """Yields a fixed slice wherever one of the first two examples has a token of its output."""
        for text, tokens in zip(parent.results[:2], self._output_tokens[:2], strict=True):
            for token in tokens:
                for match in re.finditer(f"(?={re.escape(token)})", (text or "").lower()):
                    yield 22, "Mid", match.start() + 1, len(token)

    def _add_word_edits(self, variable: Value) -> list[Value]:
        """Applies each edit that the examples show alone, and then the replacements in sequence."""
        edits = candidate_steps.find_word_edits(variable.results, self._task.outputs)
        added = self._execute(variable, *[(13, "Substitute", old, new) for old, new in edits])
        edited = variable
        for old, new in edits:
            if new:
                added += self._execute(edited, (10, "Substitute", old, new))
                edited = apply_operation(10, "Substitute", edited, old, new)
        return added

    def _add_case_and_padding(self, value: Value) -> None:
        for cost, name in enumerate(CASE_OPERATIONS, start=5):
            self._execute(value, (cost, name))
        self._execute(value, (6, "Trim"))
        if any(text and text[0].isdecimal() for text in value.results):
            widths = {len(token) for token in self._output_tokens[0] if token[0] == "0"} | {2}
            self._execute(value, *[(8, "Pad", width, "0") for width in sorted(widths)])
            self._execute(value, (12, "Ordinal"))

    def _add_dates(self, variable: Value) -> None:
        """Adds the date fields of `variable` in each date order, and of its rounded times."""
        for cost, order in enumerate(DATE_ORDERS, start=12):
            self._add_date_fields(variable, order, cost)
        steps = [
            (8, "FloorTime", minutes, offset) for minutes in PERIOD_MINUTES for offset in (0, 1)
        ]
        for period_start in self._execute(variable, *steps):
            self._add_date_fields(period_start, "mdy", 12)

    def _add_date_fields(self, parent: Value, order: str, cost: int) -> None:
        date_formats = [f"%{code}" for code in date_operations.FORMAT_CODES]
        date_formats += [f"%-{code}" for code in date_operations.PADDED_WIDTHS]
        for date_format in date_formats:
            # The quarter, week, day of the year and second are rarely intended.
            rarity_cost = 6 if date_format[-1] in "qVjS" else 0
            self._execute(parent, (cost + rarity_cost, "Date", order, date_format))

    def _add_numbers(self, variable: Value) -> None:
        """Adds counts, unit conversions and roundings, if the outputs hold any number."""
        if not self._number_formats:
            return
        delimiters = map(re.escape, find_delimiters(variable.results))
        patterns = [".", r"\S+", r"\d", LETTER_PATTERN, *delimiters]
        for count in self._execute(variable, *[(20, "Count", pattern) for pattern in patterns]):
            self._execute(count, (4, "Sum", "1"))

        second_and_last = [
            apply_operation(14, "RegexExtract", variable, NUMBER_PATTERN, instance)
            for instance in (2, -1)
        ]
        later_numbers = [value for value in second_and_last if None not in value.results]
        if len(later_numbers) == 2:
            self._add_arithmetic(variable, later_numbers[0])
            minutes = apply_operation(14, "Product", variable, "60")
            self._execute(minutes, (4, "Sum", later_numbers[0]))  # 2:15 is 135 minutes.
        for unit in "60", "12":  # Hours and minutes, or feet and inches.
            self._execute(apply_operation(16, "Quotient", variable, unit), (4, "Floor", "1"))
            self._execute(variable, (20, "Mod", unit))

        for number in variable, *later_numbers:
            added = self._execute(number, *[(16, "Product", factor) for factor in SCALE_FACTORS])
            added += self._execute(number, *self._iter_affine_steps(number))
            added += self._add_roundings(number)
            self._add_number_formats([number, *added])

    def _add_roundings(self, number: Value) -> list[Value]:
        """Adds and returns `number` rounded to each of `ROUNDING_UNITS`, and the ends of bins."""
        added = []
        for rank, unit in enumerate(ROUNDING_UNITS):
            cost = 14 + rank // 2
            added += self._execute(number, (cost, "MRound", unit), (cost + 1, "Ceiling", unit))
            # The offsets give the ends of bins such as 20-30, 20-29 and 21-30.
            offsets = [unit]
            if unit.isdecimal():
                offsets += [str(int(unit) - 1), "1"]
            bin_start = apply_operation(cost + 1, "Floor", number, unit)
            added += self._execute(bin_start, *[(6, "Sum", offset) for offset in offsets])
            added += self._execute(number, (cost + 1, "Floor", unit))
        return added

    def _add_arithmetic(self, first: Value, second: Value) -> None:
        steps = [(20, name, second) for name in ("Sum", "Difference", "Product", "Quotient")]
        self._add_number_formats(self._execute(first, *steps))
        ratio = apply_operation(20, "Quotient", first, second)
        percentages = self._execute(ratio, (6, "Product", "100"))
        self._add_number_formats(percentages)

    def _iter_affine_steps(self, number: Value) -> Iterator[Step]:
        """Yields the first example's offset and factor, if two more examples can confirm them."""
        if len(self._task.outputs) <= 2:
            return
        with contextlib.suppress(ValueError, ArithmeticError):
            input_number = parse_number(number.results[0])
            output_number = parse_number(self._task.outputs[0])
            yield 22, "Sum", format_plain(output_number - input_number)
            yield 22, "Product", format_plain(round(output_number / input_number, 6))

    def _add_number_formats(self, numbers: Iterable[Value]) -> None:
        for number in numbers:
            cost = 6 if number.operation else 13
            for number_format in self._number_formats:
                self._execute(number, (cost, "Text", number_format))


def _infer_number_formats(outputs: Iterable[str]) -> list[str]:
    """Returns up to six spreadsheet formats that could have produced the numbers in `outputs`."""
    number_formats = []
    for number in re.findall(NUMBER_PATTERN, " ".join(outputs)):
        integer_digits, point, fraction_digits = number.lstrip("-").partition(".")
        if "," in integer_digits:
            integer_format = "#,##0"
        elif integer_digits.startswith("0"):
            integer_format = "0" * len(integer_digits)
        else:
            integer_format = "0"
        for digit in "0#":
            number_formats.append(integer_format + point + digit * len(fraction_digits))
    return list(dict.fromkeys(number_formats))[:6]
