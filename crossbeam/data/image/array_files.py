"""Reads files that hold many labelled images as arrays: IDX, .npz, and tables of pixels."""

import itertools
import math
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data import files, formats
from crossbeam.data.image import image_processing
from crossbeam.data.tabular import table_header, table_reader
from crossbeam.data.tabular.table_header import Line
from crossbeam.errors import InputError

IDX_UINT8_MAGIC = b"\0\0\x08"  # The fourth byte of an IDX file is its number of axes.


class ImageArrays(NamedTuple):
    """The content of one data set file."""

    images: np.ndarray  # uint8, with one image along each index of the first axis.
    labels: np.ndarray  # One-dimensional.
    source_files: list[str]  # The file, followed by any separate file of labels.


def is_idx_label_file(path: str) -> bool:
    """Returns whether `path` is named like MNIST's train-labels-idx1-ubyte."""
    return bool(re.search("labels.idx1", os.path.basename(path)))


def read_image_arrays(path: str, label_column: str) -> ImageArrays:
    """Reads the images and the labels in an IDX file, an .npz file or a table of pixels.

    Args:
        path: The file. An IDX file of images needs its file of labels in the same directory.
        label_column: The name or number of a table's label column, or "" to detect it.

    Raises:
        InputError: The file has another format, or is malformed.
    """
    source_files = [path]
    directory, _, name = path.rpartition("/")
    file_format = formats.get_format(path)
    if file_format == "arrays":
        pixels, labels = _read_npz(path)
    elif file_format in ("delimited", "spreadsheet"):
        pixels, labels = _read_pixel_table(path, label_column)
    elif re.search("images.idx3", name):
        label_file_name = re.sub("images(.)idx3", r"labels\1idx1", name)
        source_files += files.find_matches(f"{directory}/{label_file_name}")
        pixels, labels = map(_read_idx, source_files)
    else:
        raise InputError(
            f"{path} is not a directory of classes, or a *-images-idx3-ubyte, .npz or .csv file"
        )
    if labels.shape not in [(len(pixels),), (len(pixels), 1)]:
        raise InputError(f"{path} has {len(pixels)} images, but labels of shape {labels.shape}")
    images = image_processing.convert_to_uint8(pixels, f"an image in {path}")
    return ImageArrays(images, labels.ravel(), source_files)


def _read_idx(path: str) -> np.ndarray:
    with formats.open_decompressed(path) as stream:
        content = stream.read()
    try:
        if not content.startswith(IDX_UINT8_MAGIC):
            raise ValueError("it has the wrong magic number")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is not a complete IDX file of bytes: {error}") from None


def _read_npz(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels and the labels. Their number of axes identifies them, not their names."""
    try:
        with formats.open_decompressed(path, seekable=True) as stream, np.load(stream) as archive:
            arrays = dict(archive)
    except InputError:  # This is a ValueError too, and already names the file.
        raise
    except (ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from None
    if len(arrays) != 2:
        raise InputError(
            f"{path} has the arrays {', '.join(arrays)}; store exactly two, the images and labels"
        )
    labels, pixels = sorted(arrays.values(), key=np.ndim)
    return np.atleast_1d(pixels), labels


def _read_pixel_table(path: str, label_column: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixels and the labels of a table with one square grey image in each row.

    The label is in `label_column`, or else in a column named "label", or else in whichever of the
    first and the last column is not constant.
    """
    lines = table_reader.read_nonempty_lines(path)
    header, first_line = _skip_header(lines, path)
    _, first_cells = first_line
    column_count = len(first_cells)
    if first_cells[-1] == "":  # Each row ends with a delimiter.
        column_count -= 1
    column_names = header[:column_count] if len(header) >= column_count else [""] * column_count
    pixel_count = column_count - 1
    side = math.isqrt(pixel_count)
    if side**2 != pixel_count:
        raise InputError(f"{path} has {pixel_count} pixels per row, which is not a square image")

    if label_column or "label" in map(str.casefold, column_names):
        candidate_columns = [table_header.find_column(label_column or "label", column_names, path)]
    else:
        candidate_columns = [0, column_count - 1]
    rows = []
    labels_by_column: dict[int, list[str]] = {column: [] for column in candidate_columns}
    for number, cells in itertools.chain([first_line], lines):
        if len(cells) < column_count or any(cells[column_count:]):
            raise InputError(
                f"{path} line {number} has {len(cells)} cells, where {column_count} are expected"
            )
        for column, labels in labels_by_column.items():
            labels.append(cells[column])
        rows.append(_parse_pixel_row(cells[:column_count], candidate_columns))

    if len(candidate_columns) > 1:
        candidate_columns = [i for i in candidate_columns if len(set(labels_by_column[i])) > 1]
    if len(candidate_columns) != 1:
        raise InputError(
            f"{path}: set data.label to the label's column, such as 0 or {column_count - 1}"
        )
    (label_index,) = candidate_columns
    pixels = np.delete(np.stack(rows), label_index, axis=1)
    invalid_rows = np.flatnonzero(np.isnan(pixels).any(axis=1))
    if invalid_rows.size:
        raise InputError(
            f"{path} image {invalid_rows[0] + 1} has a pixel that is missing or is not a number"
        )
    return pixels.reshape(-1, side, side), np.array(labels_by_column[label_index])


def _skip_header(lines: Iterator[Line], path: str) -> tuple[list[str], Line]:
    """Consumes `lines` through the first row of pixels. Returns the header, and that row."""
    header: list[str] = []
    for number, cells in itertools.islice(lines, table_header.MAX_HEADER_SEARCH_ROWS):
        if _is_pixel_row(cells):
            return header, (number, cells)
        header = [cell.strip() for cell in cells]
    raise InputError(f"{path} has no rows of pixels")


def _is_pixel_row(cells: Sequence[str]) -> bool:
    """Returns False for a title or a header, including one that numbers its columns from 0."""
    numbers = [cell.strip() for cell in cells if re.fullmatch(r"\s*\d[\d.,eE+-]*\s*", cell)]
    return len(numbers) >= max(2, len(cells) // 2) and numbers[:5] != ["0", "1", "2", "3", "4"]


def _parse_pixel_row(cells: list[str], label_columns: Sequence[int]) -> np.ndarray:
    """Returns `cells` as floats. It overwrites non-numeric label cells in `cells` with "nan".

    A non-numeric cell in `label_columns` becomes NaN. One elsewhere makes the entire row NaN.
    """
    for column in label_columns:
        if not re.fullmatch(r"\s*[\d.]+([eE][+-]?\d+)?\s*", cells[column]):
            cells[column] = "nan"
    try:
        return np.array(cells, np.float32)
    except ValueError:
        return np.full(len(cells), np.nan, np.float32)
