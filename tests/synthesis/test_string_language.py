import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossbeam.synthesis.language import Value
from crossbeam.synthesis.string_language import StringLanguage

LANGUAGE = StringLanguage()
STRATEGY_BY_TYPE = {
    str: st.text("aB -'1", max_size=6) | st.sampled_from(["a", " ", "a a-a"]),
    int: st.integers(-2, 8),
    bool: st.booleans(),
}


def select_positions(text, start, stop):
    """Returns the characters whose position, counted from 1, is in [start, stop)."""
    return "".join(char for position, char in enumerate(text, 1) if start <= position < stop)


def find_reference(needle, text, start=1):
    """Implements a spreadsheet's FIND, with 1-based positions and None for an error."""
    if not 1 <= start <= max(1, len(text)):
        return None
    for position in range(start, len(text) + 2):
        if select_positions(text, position, position + len(needle)) == needle:
            return position
    return None


def substitute_reference(text, old, new, instance=None):
    """Implements a spreadsheet's SUBSTITUTE, with None for an error."""
    if instance is not None and instance < 1:
        return None
    if not old:
        return text
    counter = itertools.count(1)
    return re.sub(re.escape(old), lambda _: new if instance in (None, next(counter)) else old, text)


def slice_reference(text, start, count):
    if start < 1 or count < 0:
        return None
    return select_positions(text, start, start + count)


def replace_reference(text, start, count, new):
    if start < 1 or count < 0:
        return None
    return select_positions(text, 1, start) + new + select_positions(text, start + count, 99)


# Independent definitions of the operations. None stands for an error.
REFERENCES = {
    "Add": lambda a, b: a + b,
    "Minus": lambda a, b: a - b,
    "Concatenate": lambda a, b: f"{a}{b}",
    "Find": find_reference,
    "Left": lambda text, count: slice_reference(text, 1, count),
    "Right": lambda text, count: (
        None if count < 0 else select_positions(text, len(text) - count + 1, 99)
    ),
    "Mid": slice_reference,
    "Len": lambda text: sum(1 for _ in text),
    "Replace": replace_reference,
    "Substitute": substitute_reference,
    "Trim": lambda text: re.sub(" +", " ", text).strip(" "),
    "Lower": lambda text: text.replace("B", "b"),
    "Upper": lambda text: text.replace("a", "A"),
    "Proper": lambda text: re.sub("(?<![a-z])[a-z]", lambda match: match[0].upper(), text.lower()),
    "Rept": lambda text, count: None if count < 0 else "".join([text] * count),
    "To_Text": lambda number: f"{number}",
    "If": lambda condition, a, b: {True: a, False: b}[condition],
    "Exact": lambda a, b: a == b,
    "Gt": lambda a, b: a - b > 0,
    "Gte": lambda a, b: not a < b,
}


@pytest.mark.parametrize("operation", LANGUAGE.operations, ids=repr)
@given(data=st.data())
def test_operation_and_its_printed_text_match_the_reference(operation, data):
    arguments = [data.draw(STRATEGY_BY_TYPE[argument_type]) for argument_type in operation.takes]
    value = LANGUAGE.apply(operation, [Value((argument,)) for argument in arguments])
    expected = REFERENCES[operation.name](*arguments)
    if expected is None:
        assert value is None
    else:
        assert value.results[0] == expected
        assert LANGUAGE.evaluate_program(str(value), {}) == expected


@given(st.text())
def test_printed_constant_round_trips(text):
    assert LANGUAGE.evaluate_program(str(Value((text,))), {}) == text


@given(
    st.lists(st.text(max_size=8), min_size=1, max_size=4), st.text(max_size=8), st.text(max_size=4)
)
def test_predicates_accept_any_text_and_fit_the_width(inputs, output, text):
    predicates = LANGUAGE.predicates(inputs, output)
    for result in text, inputs[0], 3, True:
        assert len(bytes(predicates(result))) <= LANGUAGE.width
