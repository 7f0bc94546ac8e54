import pytest

from crossbeam.synthesis.language import Task, variables
from crossbeam.synthesis.pool import Pool
from crossbeam.synthesis.string_language import StringLanguage

LANGUAGE = StringLanguage()
# Reversed, so that an overloaded name maps to its lowest arity.
OPERATIONS = {operation.name: operation for operation in reversed(LANGUAGE.operations)}
INITIAL_VALUES = ["x1", '""', *"0123", "99", '" "', '"-"', '"."', '"-cd"', '"Mr. "']


@pytest.fixture
def pool():
    return Pool(LANGUAGE, Task(variables([["ab-cd", "x-cdy"]]), ("Mr. A", "Mr. x")))


def execute(pool, name, *argument_texts):
    value_by_text = {str(value): value for value in pool.values}
    pool.execute(OPERATIONS[name], [value_by_text[text] for text in argument_texts])


def test_pool_starts_with_inputs_and_constants(pool):
    assert list(map(str, pool.values)) == INITIAL_VALUES


def test_failed_and_oversized_candidates_are_counted_but_not_kept(pool):
    execute(pool, "Add", "99", "1")
    execute(pool, "Rept", "x1", "99")
    execute(pool, "Find", '"."', "x1")
    assert pool.candidate_count == 3
    assert len(pool.values) == len(INITIAL_VALUES)


def test_smaller_equivalent_expression_replaces_the_larger(pool):
    execute(pool, "Add", "2", "3")
    execute(pool, "Len", "x1")
    execute(pool, "Gt", "1", "0")  # True equals the constant 1, but has another type.
    assert list(map(str, pool.values[len(INITIAL_VALUES) :])) == ["Len(x1)", "Gt(1, 0)"]
