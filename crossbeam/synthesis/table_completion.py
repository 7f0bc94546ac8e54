"""Fills the blank outputs of a table with a formula that is synthesized from the other rows."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from crossbeam.data import files, formats
from crossbeam.data.tabular import table_header, table_reader
from crossbeam.errors import Error, InputError
from crossbeam.synthesis import task_reader
from crossbeam.synthesis.language import Language, Result
from crossbeam.synthesis.solver import Solver

log = logging.getLogger(__name__)


def complete_table(solver: Solver, table_or_path: Any, output_column: str) -> pd.DataFrame:
    """Returns a copy of a table with its blank outputs filled, and with `attrs["formula"]`.

    Args:
        solver: Finds the formula.
        table_or_path: A file with a header, a DataFrame, or a dict of columns.
        output_column: The column to fill. "" means the last.

    Raises:
        Error: If no formula is consistent with the rows that have an output.
    """
    language = solver.language
    table, source = _load_table(table_or_path)
    headings = list(map(str, table.columns))
    if len(headings) < 2:
        raise InputError(f"{source} needs a column of inputs and a column of outputs")
    output_index = len(headings) - 1
    if output_column:
        output_index = table_header.find_column(output_column, headings, source)
    input_indices = [index for index in range(len(headings)) if index != output_index]
    cells = table.iloc[:, [*input_indices, output_index]].astype(object).fillna("").to_numpy()
    rows = [
        [task_reader.parse_cell(cell, language, source) for cell in row] for row in cells.tolist()
    ]

    input_names = task_reader.to_variable_names([headings[index] for index in input_indices])
    examples = [row for row in rows if row[-1] != ""]
    task = task_reader.build_task(examples, source, source, input_names)
    if not language.allows(task.outputs):
        raise InputError(f"{source} has an output that is too long or large for the language")
    program, candidate_count = solver.solve(task)
    if not program:
        raise Error(
            f"no formula fits {source} within {candidate_count:,} candidates; check the examples, "
            "split the transformation into steps, or raise search.budget"
        )

    variable_names = [variable.name for variable in task.inputs]
    table.isetitem(output_index, _fill_outputs(language, program, variable_names, rows))
    table.attrs["formula"] = program
    return table


def _load_table(table_or_path: Any) -> tuple[pd.DataFrame, str]:
    """Returns a new DataFrame, and its description for error messages."""
    if not isinstance(table_or_path, str | os.PathLike):
        try:
            return pd.DataFrame(table_or_path).copy(), "the table"
        except ValueError as error:
            raise InputError(f"give a file, a DataFrame or a dict of columns: {error}") from None
    paths = files.expand_paths([os.fspath(table_or_path)], formats.TABLE_FORMATS, "a table")
    if len(paths) > 1:
        raise InputError(f"{table_or_path} names {len(paths)} tables; give one at a time")
    headings, *rows = table_reader.read_header_and_rows(paths[0])
    return pd.DataFrame(rows, columns=headings, dtype=object), str(table_or_path)


def _fill_outputs(
    language: Language,
    program: str,
    variable_names: Sequence[str],
    rows: Sequence[Sequence[Result]],
) -> list[Result]:
    """Returns each row's output, computing the blank ones. Warns of those that stay blank."""
    outputs = []
    failed_inputs = []
    for *inputs, output in rows:
        if output == "":
            try:
                output = _evaluate_row(
                    language, program, dict(zip(variable_names, inputs, strict=True))
                )
            except (ValueError, TypeError):
                failed_inputs.append(inputs)
        outputs.append(output)
    if failed_inputs:
        log.warning(
            "%d row(s) stay blank, since the formula fails on them or they are too long; "
            "the first is %.200s.",
            len(failed_inputs),
            ", ".join(map(repr, failed_inputs[0])),
        )
    return outputs


def _evaluate_row(language: Language, program: str, row: dict[str, Result]) -> Result:
    # On an input above the size limit, the constant 99 no longer means "the rest of the string".
    if not all(language.allows((cell,)) for cell in row.values()):
        raise ValueError
    return language.evaluate_program(program, row)
