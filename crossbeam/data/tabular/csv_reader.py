"""Streams CSV and TSV files, detecting their delimiter and their quoting."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from crossbeam.data import formats, limits
from crossbeam.data.tabular import table_header
from crossbeam.data.tabular.table_header import Line, ParsedTable
from crossbeam.errors import InputError
from crossbeam.storage import paths

# The length of the prefix of a file from which its delimiter is detected.
SAMPLE_CHARACTERS = 2**16

type _Quoting = Literal[0, 3]  # csv.QUOTE_MINIMAL or csv.QUOTE_NONE.

csv.field_size_limit(limits.MAX_ROW_CHARACTERS)


def read_lines(path: paths.PathLike) -> Iterator[Line]:
    """Returns an iterator over all rows of a file, including any title and header."""
    sample_lines = _read_sample_lines(path)
    # A numbered column selects the detection that needs no header.
    delimiter = _detect_delimiter(sample_lines, path, columns=["0"])
    return _parse_lines(path, sample_lines, delimiter, csv.QUOTE_MINIMAL)


def open_table(
    path: paths.PathLike, columns: Sequence[str], header: bool, max_rows: int | None = None
) -> ParsedTable:
    """Returns the table in a file, whose rows are streamed.

    Args:
        path: A CSV or TSV file.
        columns: As in `table_header.parse_table`.
        header: As in `table_header.parse_table`.
        max_rows: The number of rows from which a TSV file's quoting is detected, or None for all.

    Raises:
        InputError: The file is malformed, or its quoting is ambiguous.
    """
    sample_lines = _read_sample_lines(path)
    delimiter = _detect_delimiter(sample_lines, path, columns)

    def parse_table(quoting: _Quoting) -> ParsedTable:
        lines = _parse_lines(path, sample_lines, delimiter, quoting)
        return table_header.parse_table(lines, columns, header, str(path))

    if delimiter != "\t":
        return parse_table(csv.QUOTE_MINIMAL)
    # TSV files often contain literal quotes. Parsing two of those as quoting would merge the rows
    # between them into one cell, so the mode that yields more rows is used.
    row_counts: dict[_Quoting, int] = {}
    errors = []
    quoting_modes: list[_Quoting] = [csv.QUOTE_MINIMAL, csv.QUOTE_NONE]
    for quoting in quoting_modes:
        try:
            lines = itertools.islice(parse_table(quoting).lines, max_rows)
            row_counts[quoting] = sum(1 for _, cells in lines if cells)
        except InputError as error:
            errors.append(error)
    if not row_counts:
        raise errors[-1]
    min_count = min(row_counts.values())
    max_count = max(row_counts.values())
    # In a single-column file, cell counts cannot distinguish a multi-line cell from several rows.
    if min_count != max_count and not any("\t" in line for line in _read_text(path, delimiter)):
        raise InputError(
            f"{path} has {max_count} rows if its quotes are literal text, and {min_count} if not; "
            "use JSON Lines"
        )
    return parse_table(max(row_counts, key=row_counts.__getitem__))


def _read_sample_lines(path: paths.PathLike) -> list[str]:
    """Returns the first non-blank lines of text, among which the header is."""
    with formats.open_decompressed(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig").read(SAMPLE_CHARACTERS)
    nonblank_lines = [line for line in text.split("\n") if line.strip()]
    return nonblank_lines[: table_header.MAX_HEADER_SEARCH_ROWS]


def _detect_delimiter(
    sample_lines: Sequence[str], path: paths.PathLike, columns: Sequence[str]
) -> str:
    """Returns the delimiter with the highest score. The suffix of `path` breaks ties."""
    candidates = ",;\t|" if formats.get_suffix(path) == ".csv" else "\t,;|"
    return max(candidates, key=lambda delimiter: _score_delimiter(delimiter, sample_lines, columns))


def _score_delimiter(
    delimiter: str, sample_lines: Sequence[str], columns: Sequence[str]
) -> tuple[int, int]:
    """Returns a sort key that is greater for a more plausible delimiter.

    The best delimiter separates the most of the named `columns` in one line. If it separates none,
    the key counts the lines that it splits into the same number of cells.
    """
    requested_names = table_header.get_normalized_names(columns)
    header_score = (0, 0)
    for line in sample_lines:
        names = {table_header.normalize_name(cell.strip(' "')) for cell in line.split(delimiter)}
        line_score = (len(requested_names & names), 1 if delimiter in line else 0)
        header_score = max(header_score, line_score)
    if header_score[0] > 0:
        return header_score
    if not columns:
        # The header must contain the delimiter. It is the first line, or follows a title.
        if not any(delimiter in line for line in sample_lines[:2]):
            return 0, 0
        if delimiter == "\t" and delimiter in sample_lines[0]:
            return 1, 0
    counts = [re.sub('"[^"]*"', "", line).count(delimiter) for line in sample_lines]
    return 0, max((counts.count(count) for count in counts if count), default=0)


def _has_space_after_delimiters(sample_lines: Sequence[str], delimiter: str) -> bool:
    """Returns whether a space follows every delimiter of the first line that has a delimiter."""
    if delimiter == "\t":
        return False
    for line in sample_lines:
        if delimiter in line:
            return line.count(delimiter) == line.count(f"{delimiter} ")
    return False


def _parse_lines(
    path: paths.PathLike, sample_lines: Sequence[str], delimiter: str, quoting: _Quoting
) -> Iterator[Line]:
    """Yields each row, with the number of the line on which it starts."""
    reader = csv.reader(
        _read_text(path, delimiter),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        # A space after a comma is part of the cell, unless the file has one after every comma.
        skipinitialspace=_has_space_after_delimiters(sample_lines, delimiter),
    )
    number = 1
    excess_empty_rows = 0
    try:
        for cells in reader:
            is_quoted_empty_cell = cells == [""]
            line = (
                (number, cells) if is_quoted_empty_cell else table_header.create_line(number, cells)
            )
            if line[1]:
                excess_empty_rows -= 1
            else:
                excess_empty_rows += 1
                limits.validate_empty_rows(excess_empty_rows, path, number)
            yield line
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path} line {number} has a quote that isn't closed at the end of its cell ({error})"
        ) from None


def _read_text(path: paths.PathLike, delimiter: str) -> Iterator[str]:
    """Yields the file's lines of text, and raises InputError at a binary or oversized one."""
    with formats.open_decompressed(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig")
        read_line = functools.partial(text.readline, limits.MAX_ROW_CHARACTERS)
        for number, line in enumerate(iter(read_line, ""), 1):
            if "\0" in line:
                raise InputError(f"{path} is not UTF-8 text: it contains a NUL byte")
            if len(line) > limits.MAX_ROW_VALUES:
                limits.validate_row_size(line, f"{path} line {number}", delimiter)
            yield line
