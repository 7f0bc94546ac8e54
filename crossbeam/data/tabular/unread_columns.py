"""Reports the columns of a table that a workload does not read.

Each is logged once. A column that defines the loss, such as sample weights or a loss mask, is an
error: training without it would optimize something other than what the data specifies.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypedDict

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.data import file_hashes, files, formats
from crossbeam.data.tabular import record_reader, table_header, table_reader
from crossbeam.data.tabular.table_header import normalize_name
from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache, paths
from crossbeam.storage.content_hash import hash_json

log = logging.getLogger(__name__)

# Startup must not read an entire corpus. For each entry of data.train and data.eval, local files
# are scanned in full up to MAX_SCANNED_BYTES, and then the first rows of a few more are sampled.
MAX_SCANNED_BYTES = 2**26
MIN_BYTES_PER_FILE = 2**20  # Each file counts as at least this size, which bounds their number.
MAX_SAMPLED_FILES = 4
SAMPLED_ROWS = 1000
MAX_LOGGED_NAMES = 50
SCAN_VERSION = 2  # Part of the cache key. Increment it if the scan of the same file changes.

WEIGHT_NAME = re.compile(r"((sample|example|instance|row|loss|token|class|label)_?)?weights?")
MASK_NAME = re.compile(
    r"((step_)?loss|labels?|completion|assistant|assistant_tokens|target|response|train)_?masks?"
)
TOKEN_LABELS_NAME = re.compile(r"labels|label_ids|target_ids")
IGNORED_TOKEN_LABEL = -100  # PyTorch's `ignore_index`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnCheckConfig(ComponentConfig):
    """The comma-separated columns that may stay unread although they appear to define the loss."""

    ignored_columns: str = from_setting("data.ignored_columns")


class _ColumnScan(TypedDict):
    """The result of scanning one file, as it is cached."""

    names: list[str]
    loss_columns: dict[str, str]  # For each column that defines the loss, its role and an example.


def log_unread_columns(
    source: object, names: Iterable[str], read_names: Iterable[str], logged: set[str]
) -> None:
    """Logs those of `names` that are in neither `read_names` nor `logged`.

    Args:
        source: The file that has the columns.
        names: All of its columns.
        read_names: The columns that the workload reads, in any letter case.
        logged: The columns that this run has logged. The new ones are added to it.
    """
    known_names = {normalize_name(name) for name in (*read_names, *logged)}
    unread_names = [
        name for name in dict.fromkeys(names) if name and normalize_name(name) not in known_names
    ]
    if not unread_names:
        return
    logged.update(unread_names)
    summary = ", ".join(unread_names[:MAX_LOGGED_NAMES])
    if len(unread_names) > MAX_LOGGED_NAMES:
        summary += f" and {len(unread_names) - MAX_LOGGED_NAMES:,} more"
    log.info("These columns of %s are not read: %s.", source, summary)


def validate_columns(
    file_groups: Iterable[Sequence[str]],
    config: ColumnCheckConfig,
    columns: Sequence[str],
    header: bool,
    applied_masks: Sequence[str] = (),
    logs_unread: bool = True,
) -> None:
    """Logs the unread columns of tables, and rejects any that defines the loss.

    Args:
        file_groups: The tables of each entry of `data.train` and `data.eval`.
        config: The columns that the user has declared as ignored.
        columns: The columns that the workload reads: names, or numbers from 0.
        header: Whether a file has a header even if no column is given by name.
        applied_masks: Further columns that the workload applies to its loss.
        logs_unread: False if the workload calls `log_unread_columns` itself.

    Raises:
        InputError: An unread column defines the loss, and `data.ignored_columns` does not name it.
    """
    exempt_names = {
        normalize_name(name) for name in (*config.ignored_columns.split(","), *applied_masks)
    }
    logged: set[str] = set()
    for table_files in file_groups:
        for file, scan in _scan_files(table_files, columns, header):
            read_names = _resolve_column_names(columns, scan["names"])
            accepted_names = exempt_names | set(map(normalize_name, read_names))
            for name, description in scan["loss_columns"].items():
                if normalize_name(name) not in accepted_names:
                    raise InputError(
                        f"{file} has the column {name!r} with {description}, which the loss would "
                        f"ignore; remove the column, or set data.ignored_columns={name}"
                    )
            # If a column is missing, the reader's one-line error should be the only output.
            if logs_unread and len(read_names) == len(columns):
                log_unread_columns(file, scan["names"], read_names, logged)


def list_tables(pattern: str) -> list[str]:
    """Returns the tables that a path or glob names, or none if it is invalid.

    The workload's reader reports an invalid `pattern`.
    """
    all_formats = {*formats.SUFFIXES_BY_FORMAT, formats.UNKNOWN_FORMAT}
    try:
        data_files = files.expand_paths([pattern], all_formats, "data")
    except InputError:
        return []
    return [file for file in data_files if formats.get_format(file) in formats.TABLE_FORMATS]


def _resolve_column_names(columns: Sequence[str], column_names: Sequence[str]) -> list[str]:
    """Returns the file's spelling of each of `columns` that it has."""
    resolved_names = []
    for column in columns:
        with contextlib.suppress(InputError):
            resolved_names.append(column_names[table_header.find_column(column, column_names, "")])
    return resolved_names


def _scan_files(
    table_files: Sequence[str], columns: Sequence[str], header: bool
) -> Iterator[tuple[str, _ColumnScan]]:
    """Yields the scans of the first tables. The workload's reader reports any unreadable one."""
    remaining_bytes = MAX_SCANNED_BYTES
    sampled_count = 0
    for file in table_files:
        size = None if paths.is_remote(file) else paths.get_size(paths.resolve(file))
        with contextlib.suppress(InputError):
            if size is not None and size <= remaining_bytes:
                remaining_bytes -= max(size, MIN_BYTES_PER_FILE)
                yield file, _scan_with_cache(file, columns, header)
            else:
                sampled_count += 1
                yield file, _scan_file(file, columns, header, SAMPLED_ROWS)
        if sampled_count == MAX_SAMPLED_FILES:
            return


def _scan_with_cache(file: str, columns: Sequence[str], header: bool) -> _ColumnScan:
    content_hash = file_hashes.hash_files([file])[file]
    key = hash_json([SCAN_VERSION, content_hash, formats.get_suffix(file), list(columns), header])
    entry_path = disk_cache.get_cache_directory("columns") / key
    scan: _ColumnScan | None = checksummed_files.read_entry(entry_path)
    if scan is None:
        scan = _scan_file(file, columns, header, max_rows=None)
        checksummed_files.write_entry(entry_path, scan)
    return scan


def _scan_file(
    file: str, columns: Sequence[str], header: bool, max_rows: int | None
) -> _ColumnScan:
    """Returns the file's column names, and the role of each column that defines the loss."""
    # For each column, its canonical name if that suggests a role in the loss, or else None.
    candidate_names: dict[str, str | None] = {}
    loss_columns: dict[str, str] = {}
    for record in _read_records(file, columns, header, max_rows):
        for name, cell in record.items():
            if name not in candidate_names:
                candidate_names[name] = _canonicalize_name(name) if _may_define_loss(name) else None
            canonical_name = candidate_names[name]
            if canonical_name is None or name in loss_columns:
                continue
            if role := _find_loss_role(canonical_name, _parse_cell(cell), record):
                loss_columns[name] = f"{role} ({cell!s:.40})"
    return _ColumnScan(names=list(candidate_names), loss_columns=loss_columns)


def _read_records(
    file: str, columns: Sequence[str], header: bool, max_rows: int | None
) -> Iterator[dict[str, object]]:
    """Yields rows. In a columnar file, cells that cannot define the loss are None and not read."""
    if formats.get_format(file) not in record_reader.COLUMNAR_FORMATS:
        for _, record in table_reader.read_records(file, columns, header, max_rows):
            yield record
        return
    empty_record = dict.fromkeys(record_reader.read_column_names(file))
    yield empty_record
    selected_names = list(filter(_may_define_loss, empty_record))
    if not selected_names:
        return
    if "input_ids" in empty_record:
        selected_names.append("input_ids")
    for _, record in itertools.islice(record_reader.read_records(file, selected_names), max_rows):
        yield empty_record | record


def _canonicalize_name(name: str) -> str:
    """Returns `name` in snake case, as the patterns expect it."""
    return re.sub(r"[ -]", "_", normalize_name(name))


def _may_define_loss(name: str) -> bool:
    patterns = (WEIGHT_NAME, MASK_NAME, TOKEN_LABELS_NAME)
    return any(pattern.fullmatch(_canonicalize_name(name)) for pattern in patterns)


def _parse_cell(cell: object) -> object:
    """Returns the number, boolean or list that a CSV cell spells, or else the cell."""
    if not isinstance(cell, str):
        return cell
    with contextlib.suppress(ValueError):
        return float(cell.replace(",", "."))
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell.lower())
    return cell


def _find_loss_role(canonical_name: str, cell: object, record: Mapping[str, object]) -> str | None:
    """Returns what `cell` means for the loss, or None if ignoring it changes nothing."""
    values = cell if isinstance(cell, list) else [cell]
    # Only NaN differs from itself. `math.isnan` would overflow on a very large integer.
    numbers = [value for value in values if isinstance(value, int | float) and value == value]
    if TOKEN_LABELS_NAME.fullmatch(canonical_name):
        if not isinstance(cell, list) or not numbers:
            return None
        # Labels that equal `input_ids` are the next-token targets that the loss uses anyway.
        differs_from_inputs = "input_ids" in record and cell != _parse_cell(record["input_ids"])
        return "token labels" if IGNORED_TOKEN_LABEL in numbers or differs_from_inputs else None
    if all(number == 1 for number in numbers):
        return None
    return "loss weights" if WEIGHT_NAME.fullmatch(canonical_name) else "a loss mask"
