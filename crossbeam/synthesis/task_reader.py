"""Builds synthesis tasks from JSON files and from the rows of a table.

A task is a set of input-output examples. A `Language` defines the operations and result types of
the programs that may solve it.
"""

import ast
import contextlib
import json
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from crossbeam.data import formats
from crossbeam.data.tabular import unread_columns
from crossbeam.errors import InputError
from crossbeam.synthesis.language import Language, Result, Results, Task, variables

MAX_INPUT_COUNT = 20
MAX_CELL_LENGTH = 1000
TASK_FIELDS = ("name", "trainExamples", "testExamples")


class Problem(NamedTuple):
    """An evaluation task, and further examples of it that the search never sees.

    Its repr is hashed into the evaluation data's fingerprint, so these names are fixed.
    """

    task: Task
    held_out: Task | None


def build_task(
    rows: Sequence[Sequence[Result]], source: str, name: str, input_names: Sequence[str] = ()
) -> Task:
    """Returns the task whose examples are the distinct `rows`.

    Args:
        rows: For each example, its inputs followed by its output.
        source: Where the rows came from, for error messages.
        name: The task's name.
        input_names: The names of the input variables, if not x1, x2, ...

    Raises:
        InputError: If the rows are empty, ragged, too large or contradictory.
    """
    if not rows:
        raise InputError(f"{source} has no example with an output")
    if len(set(map(len, rows))) > 1 or not 2 <= len(rows[0]) <= MAX_INPUT_COUNT + 1:
        raise InputError(
            f"{source} needs an output, and the same 1 to {MAX_INPUT_COUNT} inputs, in each example"
        )
    output_by_inputs: dict[Results, Result] = {}
    for *inputs, output in rows:
        if max(len(str(cell)) for cell in (*inputs, output)) > MAX_CELL_LENGTH:
            raise InputError(f"{source} has a cell of over {MAX_CELL_LENGTH:,} characters")
        first_output = output_by_inputs.setdefault(tuple(inputs), output)
        if first_output != output:
            raise InputError(
                f"{source} contradicts itself: {', '.join(map(repr, inputs))} gives both "
                f"{first_output!r} and {output!r}"
            )
    columns = list(zip(*output_by_inputs, strict=True))
    return Task(variables(columns, input_names), tuple(output_by_inputs.values()), name)


def to_variable_names(headings: Sequence[str]) -> list[str]:
    """Returns `headings` as identifiers, or [] unless all are distinct ASCII identifiers."""
    names = [re.sub(r"\W+", "_", heading).strip("_") for heading in headings]
    if len(set(names)) < len(names):
        return []
    for name in names:
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            return []
    return names


def parse_cell(cell: object, language: Language, source: str) -> Result:
    """Converts `cell` to one of `language.types`. A blank cell stays the empty string."""
    if isinstance(cell, float) and cell.is_integer() and float not in language.types:
        cell = int(cell)  # pandas stores an integer column that has blanks as floats.
    if language.types[0] is str and not isinstance(cell, list | dict | None):
        return str(cell)
    if isinstance(cell, str):
        with contextlib.suppress(ValueError, SyntaxError):
            cell = ast.literal_eval(cell)
    if isinstance(cell, list):
        cell = tuple(cell)
    if cell != "" and type(cell) not in language.types:
        raise InputError(f"{source} has a cell that the language has no type for: {cell!r:.100}")
    return cell


def read_problems(path: str, language: Language) -> list[Problem]:
    """Reads a JSON list of objects with `trainExamples`, and optionally `name`, `testExamples`."""
    with formats.open_decompressed(path) as stream:
        text = stream.read().decode("utf-8-sig")
    problems = []
    logged_fields: set[str] = set()
    try:
        for number, fields in enumerate(json.loads(text), 1):
            problems.append(_parse_problem(fields, number, language, str(path)))
            unread_columns.log_unread_columns(path, fields, TASK_FIELDS, logged_fields)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} is not a JSON list of tasks, each with trainExamples such as "
            f'[{{"inputs": ["a b"], "output": "b"}}] ({type(error).__name__}: {error})'
        ) from None
    return problems


def _parse_problem(
    fields: Mapping[str, Any], number: int, language: Language, path: str
) -> Problem:
    """Parses one task's JSON object. Test examples that repeat training examples are dropped."""
    train_rows = _parse_rows(fields["trainExamples"], language, path)
    test_rows = _parse_rows(fields.get("testExamples") or [], language, path)
    distinct_train_rows = set(train_rows)
    test_rows = [row for row in test_rows if row not in distinct_train_rows]
    name = str(fields.get("name", f"task {number}"))
    source = f"{path}: {name}"
    build_task([*train_rows, *test_rows], source, name)  # Validates that the two sets agree.
    task = build_task(train_rows, source, name)
    return Problem(task, build_task(test_rows, source, name) if test_rows else None)


def _parse_rows(
    examples: Iterable[Mapping[str, Any]], language: Language, path: str
) -> list[Results]:
    """Returns a tuple for each JSON example: its inputs, followed by its output."""
    rows = []
    for example in examples:
        cells = example["inputs"] + [example["output"]]
        rows.append(tuple(parse_cell(cell, language, path) for cell in cells))
    return rows
