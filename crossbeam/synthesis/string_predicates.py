"""The Boolean features that the policy sees of a string, an integer or a Boolean on one example.

No predicate executes a program. Many compare a result with the example's copied spans: the maximal
substrings of the output that also occur in an input. The order of the predicates fixes the rows of
the policy's weights, so it is part of the checkpoint format.
"""

import os
import re
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

PUNCTUATION = re.compile(r"[\W_]+")
TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.S)
FEATURIZED_INPUT_COUNT = 3  # Later inputs have no per-input predicates.


class Span(NamedTuple):
    """The range of an input that holds a substring of the output."""

    input_index: int
    start: int
    end: int


def _count_common_prefix(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))


def _find_copied_spans(inputs: Sequence[str], output: str) -> tuple[list[Span], set[int]]:
    """Greedily splits `output` into maximal substrings of `inputs`. All are in lower case.

    Returns:
        Where the inputs hold those substrings, and the substrings' boundaries in `output`.
    """
    spans: list[Span] = []
    boundaries: set[int] = set()
    start = 0
    while start < len(output):
        end = start
        while end < len(output) and any(output[start : end + 1] in text for text in inputs):
            end += 1
        substring = output[start:end]
        stripped = re.sub(r"^[\W_]+|[\W_]+$", "", substring)
        for piece in filter(None, {substring, stripped}):
            piece_start = start + substring.index(piece)
            boundaries |= {piece_start, piece_start + len(piece)}
            if not PUNCTUATION.sub("", piece):
                continue
            for index, text in enumerate(inputs):
                spans += [
                    Span(index, *match.span()) for match in re.finditer(re.escape(piece), text)
                ]
        start = max(end, start + 1)
    return spans, boundaries


def _shift_sets(number_sets: Sequence[Collection[int]], offsets: range) -> list[set[int]]:
    """Returns each of `number_sets` shifted by each of `offsets`."""
    return [
        {number + offset for number in numbers} for numbers in number_sets for offset in offsets
    ]


class StringPredicates:
    """Precomputes what the predicates need from one example, and evaluates them on results."""

    def __init__(self, inputs: Sequence[str], output: str) -> None:
        self._inputs = inputs
        self._padded_inputs = [*inputs, *[None] * FEATURIZED_INPUT_COUNT][:FEATURIZED_INPUT_COUNT]
        self._output = output
        self._lower_output = output.lower()
        self._alphanumeric_output = PUNCTUATION.sub("", output).lower()
        self._output_chars = set(output)
        self._output_punctuation = PUNCTUATION.findall(output)
        self._token_index_by_start = {
            match.start(): index for index, match in enumerate(TOKEN.finditer(output))
        }
        self._token_index_by_start[len(output)] = -1

        # The closest that any input is to the output, as baselines for measuring progress.
        self._best_prefix_length = max(_count_common_prefix(text, output) for text in inputs)
        self._best_suffix_length = max(
            _count_common_prefix(text[::-1], output[::-1]) for text in inputs
        )
        self._min_extra_chars = min(self._count_extra_chars(text) for text in inputs)
        self._min_missing_chars = min(len(self._output_chars.difference(text)) for text in inputs)
        self._min_length_difference = min(abs(len(text) - len(output)) for text in inputs)

        lower_inputs = [text.lower() for text in inputs]
        self._spans, boundaries = _find_copied_spans(lower_inputs, self._lower_output)
        self._output_boundaries = boundaries | {0, len(output)}
        self._span_starts = [self._get_span_starts(index) for index in range(len(inputs))]
        self._span_ends = [self._get_span_ends(index) for index in range(len(inputs))]
        self._integer_sets = self._build_integer_sets()

    def evaluate_integer(self, number: int) -> list[bool]:
        """Returns whether `number` is each kind of useful position or length, or is printed."""
        as_text = [str(number) in self._output, str(number) == self._output]
        return [number in numbers for numbers in self._integer_sets] + as_text

    def evaluate_boolean(self, value: bool) -> list[bool]:
        """Returns whether `value` agrees with each of several properties of the example."""
        output = self._output
        first_input = self._inputs[0]
        properties = [
            True,
            not output,
            not self._spans,
            len(output) > len(first_input),
            output in first_input,
            *[text == output for text in self._padded_inputs],
        ]
        return [value == is_true for is_true in properties]

    def evaluate_string(self, text: str) -> list[bool]:
        """Returns the properties of `text` alone, against the output, and against the inputs."""
        lower_text = text.lower()
        alphanumeric = PUNCTUATION.sub("", text).lower()
        offset = self._find_in_output(lower_text, len(text))
        return [
            *_evaluate_shape(text, alphanumeric),
            *self._evaluate_containment(text, lower_text, alphanumeric, is_in_output=offset >= 0),
            *self._evaluate_similarity(text),
            *self._evaluate_alignment(offset, len(text)),
            *[input_text == text for input_text in self._padded_inputs],
            *[input_text is not None and text in input_text for input_text in self._padded_inputs],
            *self._evaluate_position_in_input(text),
        ]

    def _get_span_starts(self, input_index: int) -> set[int]:
        return {span.start for span in self._spans if span.input_index == input_index}

    def _get_span_ends(self, input_index: int) -> set[int]:
        return {span.end for span in self._spans if span.input_index == input_index}

    def _count_extra_chars(self, text: str) -> int:
        """Returns how many characters of `text` do not occur in the output."""
        return sum([char not in self._output_chars for char in text])

    def _build_integer_sets(self) -> list[Container[int]]:
        """Returns sets of the positions and lengths that a formula is likely to need."""
        inputs = self._inputs
        spans = self._spans
        starts = {span.start for span in spans}
        ends = {span.end for span in spans}
        lengths = {span.end - span.start for span in spans}
        suffix_lengths = {
            span.end - span.start for span in spans if span.end == len(inputs[span.input_index])
        }
        gaps = {
            later.start - earlier.end
            for later in spans
            for earlier in spans
            if later.input_index == earlier.input_index and later.start > earlier.end
        }
        punctuation_positions = {
            match.start() + 1 for text in inputs for match in re.finditer(r"[\W_]", text)
        }
        baselines = [
            {len(self._output)},
            {self._best_prefix_length},
            {self._best_suffix_length},
            {self._min_length_difference},
        ]
        input_indices = range(FEATURIZED_INPUT_COUNT)
        input_lengths = [{len(text)} if text else set() for text in self._padded_inputs]
        stem_lengths = {len(text) - self._best_suffix_length for text in inputs}
        upper_bounds = (0, 7, 11, 21, len(self._output), max(map(len, inputs)) + 1)
        return [
            *_shift_sets([starts, ends, lengths, suffix_lengths], range(-2, 3)),
            *_shift_sets([gaps, punctuation_positions, self._output_boundaries], range(-1, 2)),
            *_shift_sets(baselines, range(-1, 2)),
            *_shift_sets([self._get_span_starts(index) for index in input_indices], range(1, 2)),
            *[self._get_span_ends(index) for index in input_indices],
            *_shift_sets(input_lengths, range(-1, 2)),
            *_shift_sets([stem_lengths], range(2)),
            *[{constant} for constant in (0, 1, 2, 3, 4, 5, 99)],
            *[range(-99, bound) for bound in upper_bounds],
        ]

    def _find_in_output(self, lower_text: str, length: int) -> int:
        """Returns the offset of a string in the output, preferring its end, or -1."""
        if not lower_text:
            return -1
        if self._lower_output.endswith(lower_text):
            return len(self._output) - length
        return self._lower_output.find(lower_text)

    def _evaluate_containment(
        self, text: str, lower_text: str, alphanumeric: str, is_in_output: bool
    ) -> list[bool]:
        """Compares `text` with the output exactly, ignoring case, and ignoring punctuation."""
        output = self._output
        lower_output = self._lower_output
        alphanumeric_output = self._alphanumeric_output
        return [
            text == output,
            text in output,
            output.startswith(text),
            output.endswith(text),
            output in text,
            text.startswith(output),
            text.endswith(output),
            lower_text == lower_output,
            is_in_output,
            lower_output.startswith(lower_text),
            lower_output.endswith(lower_text),
            lower_output in lower_text,
            lower_text.startswith(lower_output),
            lower_text.endswith(lower_output),
            text.strip() in output,
            text[1:] in output,
            text[:-1] in output,
            text[:1] == output[:1],
            text[-1:] == output[-1:],
            alphanumeric == alphanumeric_output,
            alphanumeric in alphanumeric_output,
            alphanumeric_output in alphanumeric,
            alphanumeric_output.startswith(alphanumeric),
            alphanumeric_output.endswith(alphanumeric),
            PUNCTUATION.findall(text) == self._output_punctuation,
        ]

    def _evaluate_similarity(self, text: str) -> list[bool]:
        """Compares the characters and length of `text` with the output's and the baselines."""
        output = self._output
        chars = set(text)
        length = len(text)
        output_length = len(output)
        return [
            chars <= self._output_chars,
            chars >= self._output_chars,
            chars.isdisjoint(self._output_chars),
            length < output_length,
            length == output_length,
            abs(length - output_length) <= 1,
            abs(length - output_length) < self._min_length_difference,
            4 * length >= output_length,
            2 * length >= output_length,
            4 * length >= 3 * output_length,
            length > 2 * output_length,
            text.startswith(output[: self._best_prefix_length + 1]),
            text.startswith(output[: self._best_prefix_length]),
            text.endswith(output[-self._best_suffix_length - 1 :]),
            text.endswith(output[output_length - self._best_suffix_length :]),
            self._count_extra_chars(text) < self._min_extra_chars,
            len(self._output_chars - chars) < self._min_missing_chars,
            output.count(text) > 1,
        ]

    def _evaluate_alignment(self, offset: int, length: int) -> list[bool]:
        """Compares the ends of a match at `offset` with the output's spans and tokens."""
        is_in_output = offset >= 0
        start_token = self._token_index_by_start.get(offset)
        end_token = self._token_index_by_start.get(offset + length) if is_in_output else None
        return [
            offset in self._output_boundaries,
            is_in_output and offset + length in self._output_boundaries,
            start_token is not None,
            end_token is not None,
            *[start_token == index for index in range(1, 6)],
            *[end_token == index for index in range(1, 6)],
        ]

    def _evaluate_position_in_input(self, text: str) -> list[bool]:
        """Describes where the first input that contains `text` does so, or returns []."""
        if not text:
            return []
        for input_text, starts, ends in zip(
            self._inputs, self._span_starts, self._span_ends, strict=True
        ):
            start = input_text.find(text)
            if start < 0:
                continue
            end = start + len(text)
            last_start = input_text.rfind(text)
            count = input_text.count(text)
            return [
                True,
                start == 0,
                input_text.endswith(text),
                count > 1,
                count > 2,
                count > self._output.count(text),
                count < self._output.count(text),
                start in starts,
                start in ends,
                end in starts,
                end in ends,
                end + 1 in starts,
                last_start in ends,
                last_start + len(text) in starts,
                input_text[start - 1].isalnum(),
                input_text[end : end + 1].isalnum(),
            ]
        return []


def _evaluate_shape(text: str, alphanumeric: str) -> list[bool]:
    """Returns the properties of `text` that do not depend on the example."""
    length = len(text)
    return [
        not text,
        length == 1,
        length <= 3,
        length <= 8,
        text.isdigit(),
        text.isalpha(),
        text.isalnum(),
        not alphanumeric,
        text.islower(),
        text.isupper(),
        text.istitle(),
        text == " ",
        " " in text,
        "  " in text,
        text != text.strip(),
        text[:1].isalnum(),
        text[-1:].isalnum(),
    ]
