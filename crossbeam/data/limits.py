"""The limits on what a data file may expand to. docs/input-limits.md states them for users."""

import contextlib
import io
import resource
import zipfile
from collections.abc import Buffer, Callable
from pathlib import Path
from typing import IO

from crossbeam.errors import InputError

# A file may expand to MIN_EXPANSION_LIMIT bytes, or to MAX_EXPANSION_RATIO times its size if that
# is more. Natural text and tables compress by a factor of 3 to 30.
MIN_EXPANSION_LIMIT = 2**29
MAX_EXPANSION_RATIO = 250
# A decompressor reads ahead, which understates the ratio so far. This lower ratio therefore
# triggers a measurement of the full file.
MEASUREMENT_TRIGGER_RATIO = 50
RATIO_WARMUP_BYTES = 2**20  # A stream's ratio is ignored until it has produced this many bytes.
UNCHECKED_MEMORY_BYTES = 2**28  # Smaller allocations are not compared with the memory limit.
MAX_ROW_CHARACTERS = 2**27
MAX_ROW_VALUES = 2**23
MAX_NESTING_DEPTH = 100
MAX_EMPTY_ROWS = 2**21  # In excess of the non-empty rows. A spreadsheet has 2**20 rows.


def get_expansion_limit(file_bytes: int) -> int:
    """Returns the maximum size that a file of `file_bytes` bytes may expand to."""
    return max(MIN_EXPANSION_LIMIT, MAX_EXPANSION_RATIO * file_bytes)


def validate_expansion(path: object, file_bytes: int, expanded_bytes: int) -> None:
    """Raises InputError if `expanded_bytes` exceeds the limit for a file of `file_bytes` bytes."""
    limit = get_expansion_limit(file_bytes)
    if expanded_bytes > limit:
        raise InputError(
            f"{path} has {file_bytes:,} bytes and expands to more than the limit of {limit:,}; "
            "if that is intended, store the data uncompressed, or in several files"
        )


class ExpansionGuard(io.RawIOBase):
    """A decompressed stream that calls `validate_size` once, if its compression ratio is high.

    `validate_size` decompresses the full file and discards the output, so that a file over the
    limit is rejected before its reader has parsed much of it.
    """

    def __init__(
        self, decompressed: IO[bytes], compressed: IO[bytes], validate_size: Callable[[], None]
    ) -> None:
        self._decompressed = decompressed
        self._compressed = compressed
        self._validate_size: Callable[[], None] | None = validate_size
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        block = self._decompressed.read(min(len(view), RATIO_WARMUP_BYTES))
        view[: len(block)] = block
        self._byte_count += len(block)
        if self._validate_size and self._exceeds_trigger_ratio():
            self._validate_size()
            self._validate_size = None
        return len(block)

    def _exceeds_trigger_ratio(self) -> bool:
        if self._byte_count <= RATIO_WARMUP_BYTES:
            return False
        return self._byte_count > MEASUREMENT_TRIGGER_RATIO * self._compressed.tell()


def get_stream_size(stream: IO[bytes]) -> int:
    """Returns the size of a seekable stream, and rewinds it."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    return size


def validate_zip_archive(path: object, stream: IO[bytes], file_bytes: int) -> None:
    """Raises InputError if a spreadsheet or .npz file expands too far. Rewinds `stream`."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
            validate_expansion(path, file_bytes, sum(member.file_size for member in members))
    except zipfile.BadZipFile:
        pass  # An .xls file is not a ZIP archive, and each reader reports a corrupt file.
    stream.seek(0)


def validate_row_size(text: str, location: str, separators: str) -> None:
    """Raises InputError if an unparsed row is too long, or has too many of `separators`."""
    if len(text) <= MAX_ROW_VALUES:
        return
    if len(text) >= MAX_ROW_CHARACTERS:
        raise InputError(
            f"{location} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; "
            "split it into several rows"
        )
    if sum(map(text.count, separators)) > MAX_ROW_VALUES:
        raise InputError(
            f"{location} has more than the limit of {MAX_ROW_VALUES:,} values; "
            "split it into several rows"
        )


def validate_empty_rows(excess_count: int, path: object, line_number: int) -> None:
    """Raises InputError if `excess_count`, empty minus non-empty rows, exceeds MAX_EMPTY_ROWS."""
    if excess_count > MAX_EMPTY_ROWS:
        raise InputError(
            f"{path} has more than the limit of {MAX_EMPTY_ROWS:,} empty rows by line "
            f"{line_number}; remove them"
        )


def validate_nesting(value: object, location: str) -> None:
    """Raises InputError if lists and dicts in `value` nest deeper than MAX_NESTING_DEPTH."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        children: list[object] = []
        for container in level:
            if isinstance(container, dict):
                children.extend(container.values())
            elif isinstance(container, list):
                children.extend(container)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise create_nesting_error(location)


def create_nesting_error(location: str) -> InputError:
    """Returns the error for a row at `location` that nests too deeply."""
    return InputError(
        f"{location} is not JSON that can be read: it nests deeper than the limit of "
        f"{MAX_NESTING_DEPTH} levels; flatten it"
    )


def validate_memory(path: object, required_bytes: int) -> None:
    """Raises InputError if decoding `path` needs more memory than this process's limit."""
    if required_bytes <= UNCHECKED_MEMORY_BYTES:
        return
    limit = _get_memory_limit()
    if required_bytes > limit:
        raise InputError(
            f"{path} needs {required_bytes / 2**30:.1f} GiB to decode, and this process is limited "
            f"to {limit / 2**30:.1f} GiB; crop or downsample it, or use a machine with more memory"
        )


def _get_memory_limit() -> int:
    """Returns the minimum of the physical memory, the cgroup's limit and `ulimit -v`."""
    import psutil  # Slow to import.

    candidates = [psutil.virtual_memory().total]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        candidates.append(address_space)
    with contextlib.suppress(OSError, ValueError):  # The file holds "max" if there is no limit.
        candidates.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(min(candidates))
