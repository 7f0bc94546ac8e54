"""Interprets the `--input` and `--out` of `crossbeam predict`, and writes the prediction."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from crossbeam.cli import table_encoding
from crossbeam.data import files, formats
from crossbeam.errors import InputError
from crossbeam.generation import response_notes
from crossbeam.storage import paths

if TYPE_CHECKING:
    import pandas as pd

# What a workload's `predict` returns: a text, a list of texts, a DataFrame, a NIfTI image, or for a
# user's workload, anything.
type Prediction = Any

PLAIN_TEXT_SUFFIXES = ("", ".out", ".log")
# Formats of tables and archives that crossbeam neither reads nor writes.
UNSUPPORTED_DATA_SUFFIXES = (
    ".7z", ".avro", ".br", ".db", ".dta", ".duckdb", ".h5", ".hdf5", ".ipc", ".lz4", ".orc",
    ".pickle", ".pkl", ".pq", ".psv", ".sav", ".sqlite", ".tab", ".tar", ".tgz", ".zip",
)  # fmt: skip


def resolve_input(input_flag: str) -> str | paths.PathLike:
    """Returns `--input` as a path if it names a file or a directory, and otherwise as a text.

    Raises:
        InputError: It looks like a file's name, but matches no file.
    """
    if paths.is_remote(input_flag):
        return paths.resolve(input_flag)
    path = os.path.expanduser(input_flag)
    # A single word, or one at the root such as "/tmp", is a text even if it names a directory.
    is_directory = os.sep in path.lstrip(os.sep) and os.path.isdir(path)
    if os.path.isfile(path) or is_directory:
        return Path(path)
    if _is_probable_file_name(input_flag):
        files.find_matches(input_flag)  # This raises InputError if nothing matches.
        return Path(path)
    return input_flag


def _is_probable_file_name(text: str) -> bool:
    file_format = formats.get_format(text)
    if "\n" in text or "://" in text or file_format == formats.UNKNOWN_FORMAT:
        return False
    # A sentence may end in the name of a text file or a web page, but rarely in that of a table.
    return file_format != "text" or " " not in text


def resolve_output_path(input_flag: str, out_flag: str | None) -> str | None:
    """Returns the absolute path of the file to write, or None to print the prediction.

    A volume's mask is always written to a file, by default `STEM_mask.nii.gz`.

    Raises:
        InputError: `--out` has an unsupported suffix, is in a bucket, or exists.
    """
    input_format = formats.get_format(input_flag)
    if input_format == "volume":
        stem, _ = os.path.splitext(formats.strip_compression_suffix(os.path.basename(input_flag)))
        out_flag = out_flag or f"{stem}_mask.nii.gz"
        if not out_flag.endswith((".nii", ".nii.gz")):
            raise InputError(
                f"--out={out_flag} is not a NIfTI file; a mask's name ends in .nii.gz or .nii"
            )
    elif out_flag:
        is_table_input = input_format in formats.TABLE_FORMATS or os.path.isdir(input_flag)
        _validate_output_suffix(out_flag, is_table_input)
    else:
        return None
    if paths.is_remote(out_flag):
        raise InputError(f"--out={out_flag} is in a bucket; name a new, local file")
    output_path = os.fspath(paths.resolve(out_flag))
    if os.path.lexists(output_path):
        raise InputError(f"--out={output_path} exists; name a new, local file")
    return output_path


def _validate_output_suffix(output_path: str, is_table_input: bool) -> None:
    """Raises InputError if the suffix stands for a format that cannot be written."""
    file_format = formats.get_format(output_path)
    suffix = formats.get_suffix(output_path)
    if file_format in (*table_encoding.WRITABLE_FORMATS, "text") or suffix in PLAIN_TEXT_SUFFIXES:
        return
    # A generated text may have any other suffix, since it may be a web page or a program.
    is_unknown = file_format == formats.UNKNOWN_FORMAT and suffix not in UNSUPPORTED_DATA_SUFFIXES
    if is_unknown and not is_table_input:
        return
    writable_suffixes = [
        known_suffix
        for known_suffix, known_format in formats.FORMAT_BY_SUFFIX.items()
        if known_format in table_encoding.WRITABLE_FORMATS
    ]
    raise InputError(
        f"--out={output_path}: predict writes no {suffix} files; use "
        f"{', '.join(writable_suffixes)} or .txt, optionally followed by "
        f"{', '.join(formats.COMPRESSIONS)}"
    )


def format_prediction(prediction: Prediction) -> str:
    """Returns `prediction` as text: a table as CSV, and several texts separated by `---`."""
    if _is_text_list(prediction):
        return "\n---\n".join(prediction)
    if hasattr(prediction, "to_csv"):
        return table_encoding.format_delimited(prediction).removesuffix("\n")
    return str(prediction)


def write_prediction(prediction: Prediction, output_path: str) -> None:
    """Writes `prediction` atomically, in the format and compression that the suffixes name."""
    content = table_encoding.compress_content(
        _encode_prediction(prediction, output_path), output_path
    )
    with paths.translate_storage_errors(output_path):
        paths.make_parent_directory(paths.resolve(output_path))
        paths.write_atomically(output_path, content)


def _encode_prediction(prediction: Prediction, output_path: str) -> bytes:
    """Returns the uncompressed content of the output file."""
    if hasattr(prediction, "affine"):  # A NIfTI image.
        return prediction.to_bytes()
    if hasattr(prediction, "columns"):  # A DataFrame.
        return table_encoding.encode_table(prediction, output_path)
    if isinstance(prediction, str):
        prediction = [prediction]
    if formats.get_format(output_path) in table_encoding.WRITABLE_FORMATS:
        return table_encoding.encode_table(_convert_to_table(prediction), output_path)
    if _is_text_list(prediction):
        prediction = list(map(_append_note, prediction))
    return f"{format_prediction(prediction)}\n".encode()


def _is_text_list(prediction: object) -> TypeGuard[list[str]]:
    return isinstance(prediction, list) and all(isinstance(item, str) for item in prediction)


def _append_note(response: str) -> str:
    """Returns `response`, followed by a line with its note, such as that it was truncated."""
    note = response_notes.get_note(response)
    return f"{response}\n[{response_notes.NOTE}: {note}]" if note else response


def _convert_to_table(prediction: Prediction) -> "pd.DataFrame":
    """Returns a table with one row for each text, or a single row for any other value."""
    import pandas as pd  # Slow to import.

    if _is_text_list(prediction):
        return response_notes.create_table(prediction)
    if isinstance(prediction, Mapping):
        return pd.DataFrame([prediction])
    cell = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    return pd.DataFrame({"response": [cell]})
