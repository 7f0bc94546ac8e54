import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossbeam.synthesis import spreadsheet_operations
from crossbeam.synthesis.string_language import StringLanguage
from crossbeam.synthesis.task_reader import build_task

LANGUAGE = StringLanguage()
CELLS = st.text("aB1 -.\\%]^é٣\n", max_size=7) | st.text(max_size=4)


def make_task(output_by_input):
    return build_task(list(output_by_input.items()), source="", name="")


@given(st.dictionaries(CELLS, CELLS, min_size=1, max_size=4), st.sampled_from([0, 50, 1500]))
def test_assembled_formula_fits_every_example_within_the_budget(examples, budget):
    task = make_task(examples)
    result = LANGUAGE.assemble(task, budget)
    assert result.candidate_count <= budget
    if result.program:
        for index, output in enumerate(task.outputs):
            assert LANGUAGE.evaluate_program(result.program, task.get_input_row(index)) == output


def test_unrelated_outputs_are_not_memorized():
    rng = random.Random(0)
    for _ in range(10):
        texts = [
            "".join(rng.choices(string.ascii_lowercase, k=rng.randint(5, 9))) for _ in range(8)
        ]
        task = make_task(dict(zip(texts[:4], texts[4:], strict=True)))
        assert not LANGUAGE.assemble(task, 2000).program


def test_language_with_other_operations_assembles_nothing():
    class ReducedLanguage(StringLanguage):
        operations = spreadsheet_operations.OPERATIONS[:5]

    assert not ReducedLanguage().assemble(make_task({"a b": "b", "c d": "d"}), 2000).program


@pytest.mark.parametrize(
    ("examples", "new_input", "expected"),
    [
        ({"25/12/2020": "December", "13/04/2021": "April"}, "03/04/2021", "April"),
        ({"12/25/2020": "December", "04/13/2021": "April"}, "03/04/2021", "March"),
        ({"25 12 2020": "December", "13 04 2021": "April"}, "1850-03-04", "March"),
        ({"$5.00": "5.0", "$1,234.50": "1234.5", "$17.20": "17.2"}, "-$5.00", "-5.0"),
    ],
)
def test_formula_generalizes_date_order_and_sign(examples, new_input, expected):
    result = LANGUAGE.assemble(make_task(examples), 5000)
    assert LANGUAGE.evaluate_program(result.program, {"x1": new_input}) == expected
