"""Samples synthetic spreadsheet columns of words, codes and numbers, as inputs of training tasks.

The sequence of calls on `rng` defines the training data, so changing it changes every run.
"""

import random
import re
import string
from collections.abc import Callable

from crossbeam.synthesis.language import Value, variables

# An entry is repeated to make it more likely.
SEPARATORS = [*" " * 12, *"--//..__,:@;|=#&+\\", ", ", ", ", " - ", ": ", ". ", "://"]
# A prefix and a suffix of one character each. A space stands for none.
WRAPPERS = ["()", "()", "[]", "<>", '""', "$ ", "+ ", "# ", " %", " .", "/ ", " /"]
CONSONANTS_AND_VOWELS = ["bcddfghklllmmnnnprrrsssttvw", "aaaeeeiioouy"]


def choose_weighted[T](rng: random.Random, *options: tuple[float, T]) -> T:
    """Returns the item of one of the (weight, item) `options`, drawn in proportion to weight."""
    weights, items = zip(*options, strict=True)
    return rng.choices(items, weights)[0]


def sample_word(rng: random.Random, max_length: int = 9) -> str:
    """Returns a pronounceable word, in which consonants and vowels alternate."""
    phase = rng.randrange(4) // 3  # One word in four starts with a vowel.
    length = rng.randint(2, max_length)
    return "".join(rng.choice(CONSONANTS_AND_VOWELS[(phase + i) % 2]) for i in range(length))


def sample_inputs(rng: random.Random) -> tuple[Value, ...]:
    """Returns one to three input columns of two to six rows."""
    row_count = rng.choice([2, 3, 3, 3, 4, 4, 5, 6])
    column_count = rng.choice([1, 1, 1, 1, 1, 2, 2, 3])
    max_field_count = 5 if column_count == 1 else 3
    columns = [_sample_column(rng, row_count, max_field_count) for _ in range(column_count)]
    if column_count > 1:
        columns[1] = _maybe_correlate(rng, columns[0], columns[1])
    return variables(columns)


def _maybe_correlate(rng: random.Random, first: list[str], second: list[str]) -> list[str]:
    """Returns the column `second`, which is sometimes rewritten to depend on `first`."""
    draw = rng.random()
    if draw < 0.25:  # Each cell is a word of the first column's cell.
        return [rng.choice(re.findall(r"[^\W_]+", cell)) for cell in first]
    if draw < 0.4:  # Some cells are blank, or some repeat the first column's.
        use_blanks = rng.random() < 0.5
        return [
            rng.choice([second_cell, "" if use_blanks else first_cell])
            for first_cell, second_cell in zip(first, second, strict=True)
        ]
    return second


def _sample_column(rng: random.Random, row_count: int, max_field_count: int) -> list[str]:
    """Returns cells that share a format: fields of fixed kinds, between fixed separators."""
    field_count = rng.randint(1, max_field_count)
    has_one_kind = rng.random() < 0.35
    main_separator = rng.choice(SEPARATORS)
    if has_one_kind:
        samplers = [_make_field_sampler(rng)] * field_count
    else:
        samplers = [_make_field_sampler(rng) for _ in range(field_count)]
    separators = [
        rng.choice([*[main_separator] * 3, "", *rng.sample(SEPARATORS, 3)]) for _ in samplers
    ]
    wrappers = [rng.choice(WRAPPERS) if rng.random() < 0.08 else "  " for _ in samplers]
    is_ragged = rng.random() < 0.25
    has_stray_spaces = rng.random() < 0.06

    def sample_cell() -> str:
        fields = []
        for separator, wrapper, sample_field in zip(
            ["", *separators[:-1]], wrappers, samplers, strict=True
        ):
            stray_space_count = rng.randrange(3)
            if has_stray_spaces:
                separator += " " * stray_space_count
            fields.append(separator + wrapper[0].strip() + sample_field() + wrapper[1].strip())
        if is_ragged and field_count > 1 and rng.random() < 0.5:
            del fields[rng.randrange(1, field_count)]
        return "".join(fields)

    return [sample_cell() for _ in range(row_count)]


def _make_field_sampler(rng: random.Random) -> Callable[[], str]:
    """Draws a kind of field, such as a name or a code, and returns a function that samples it."""
    length = rng.choice([1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 10])
    fixed_word = sample_word(rng, 6)
    categories = [sample_word(rng).title() for _ in range(2)]
    return choose_weighted(
        rng,
        (6, lambda: sample_word(rng).title()),
        (4, lambda: sample_word(rng)),
        (1, lambda: sample_word(rng).upper()),
        (0.5, lambda: "".join(rng.choice([char, char.upper()]) for char in sample_word(rng))),
        (4, lambda: "".join(rng.choices(string.digits, k=length))),
        (2, lambda: str(rng.randrange(10 ** rng.randint(1, 5)))),
        (1, lambda: "".join(rng.choices(string.ascii_uppercase, k=min(length, 3)))),
        (1, lambda: "".join(rng.choices(string.ascii_uppercase + 3 * string.digits, k=length))),
        (2, lambda: fixed_word),
        (1, lambda: fixed_word.title()),
        (1, lambda: rng.choice(categories)),
    )
