"""Maps file suffixes to formats, and opens files with transparent decompression."""

import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, cast

from crossbeam.data import limits
from crossbeam.errors import InputError
from crossbeam.storage import outages, paths

# The name that xopen has for each compression suffix.
COMPRESSIONS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst", ".zstd": "zst"}
SUFFIXES_BY_FORMAT = {
    "text": ".txt .md .rst",
    "delimited": ".csv .tsv",
    "json": ".jsonl .ndjson .json",
    "parquet": ".parquet",
    "arrow": ".arrow .feather",
    "spreadsheet": ".xlsx .xlsm .xlsb .xls .ods",
    # HEIC cannot be decoded. It is listed so that the error reports an unreadable image.
    "image": ".jpg .jpeg .jpe .jfif .jp2 .png .bmp .gif .tif .tiff .webp"
    " .ppm .pgm .pbm .tga .avif .heic",
    "arrays": ".npz",
    "tokens": ".bin .idx .npy",
    "volume": ".nii",
}
FORMAT_BY_SUFFIX = {
    suffix: file_format
    for file_format, suffixes in SUFFIXES_BY_FORMAT.items()
    for suffix in suffixes.split()
}
# Text and image files may have any suffix, so their readers also attempt files of this format.
UNKNOWN_FORMAT = "unknown"
TABLE_FORMATS = frozenset({"delimited", "json", "parquet", "arrow", "spreadsheet"})
ZIP_FORMATS = ("spreadsheet", "arrays")
# A compressed file that must be seekable is decompressed to disk if it exceeds this size.
MAX_BUFFERED_BYTES = 2**26

_NON_DATA_NAME = re.compile(
    r"""\..* | ~\$.* | __MACOSX | __pycache__ | lost\+found | Thumbs\.db | desktop\.ini | Icon\r
    | (readme|licen[cs]e|copying)([._-](md|txt|rst|html|pdf|mit|apache|cc.*))*
    | (?-i:NOTICE)(\.txt)? | citation\.(cff|bib)
    | (dataset|dataset_infos?|dataset_dict|dataset-metadata|datapackage|kits)\.json
    | _success | _(common_)?metadata | (md5|sha\d+)sums?(\.txt)? | .*\.(md5|sha256|crc)""",
    re.IGNORECASE | re.VERBOSE,
)


def is_non_data_file(name: str) -> bool:
    """Returns whether `name` is a hidden file, a README, a licence or a data set's metadata.

    >>> is_non_data_file("LICENSE.txt"), is_non_data_file("README")
    (True, True)
    >>> is_non_data_file("license.csv"), is_non_data_file("readme_corpus.txt")
    (False, False)
    """
    return bool(_NON_DATA_NAME.fullmatch(name))


def strip_compression_suffix(name: str) -> str:
    """Returns `name` without its last suffix if that is one of `COMPRESSIONS`."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in COMPRESSIONS else name


def get_suffix(path: paths.PathLike) -> str:
    """Returns the lowercase suffix that precedes any compression suffix.

    >>> get_suffix("A.TXT.gz")
    '.txt'
    """
    return os.path.splitext(strip_compression_suffix(os.fspath(path)))[1].lower()


def get_format(path: paths.PathLike) -> str:
    """Returns the key of `SUFFIXES_BY_FORMAT` for the suffix of `path`, or `UNKNOWN_FORMAT`."""
    return FORMAT_BY_SUFFIX.get(get_suffix(path), UNKNOWN_FORMAT)


@contextlib.contextmanager
def open_decompressed(path: paths.PathLike, seekable: bool = False) -> Iterator[IO[bytes]]:
    """Opens a file for binary reading, decompressing it within the limits of `limits`.

    Args:
        path: A local path or a URL. Its last suffix selects the compression, if any.
        seekable: Whether the reader needs random access. A compressed file is then decompressed
            in full first.

    Raises:
        InputError: The file is truncated or too large, or the `with` block fails to decode it as
            UTF-8.
    """
    compression = COMPRESSIONS.get(os.path.splitext(path)[1].lower())
    try:
        with outages.detect_outage(path), contextlib.ExitStack() as stack:
            stream = stack.enter_context(paths.open_bytes(path))
            is_zip_archive = seekable and get_format(path) in ZIP_FORMATS
            file_bytes = limits.get_stream_size(stream) if is_zip_archive else 0
            if compression:
                stream = stack.enter_context(_decompress_stream(path, stream, compression))
            if compression and seekable:
                buffer = stack.enter_context(tempfile.SpooledTemporaryFile(MAX_BUFFERED_BYTES))
                shutil.copyfileobj(stream, buffer)
                buffer.seek(0)
                stream = buffer
            if is_zip_archive:
                limits.validate_zip_archive(path, stream, file_bytes)
            yield stream
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; if it is text, save it as UTF-8") from None
    except MemoryError:
        raise InputError(
            f"{path} does not fit in this process's memory; split it into smaller files"
        ) from None
    except Exception as error:
        if not _is_decompression_error(error, is_compressed=compression is not None):
            raise
        description = compression or "compressed"
        raise InputError(f"{path} is not a complete {description} file: {error}") from None


def _is_decompression_error(error: Exception, is_compressed: bool) -> bool:
    """Returns whether `error` comes from a decompressor; those share no exception base class."""
    if re.search("zlib|isal|lzma|zstd|gzip", type(error).__module__):
        return True
    lacks_errno = type(error) is OSError and error.errno is None
    return is_compressed and (isinstance(error, EOFError) or lacks_errno)


@contextlib.contextmanager
def _decompress_stream(
    path: paths.PathLike, stream: IO[bytes], compression: str
) -> Iterator[IO[bytes]]:
    import xopen

    with xopen.xopen(stream, "rb", threads=0, format=compression) as reader:
        decompressed = cast(IO[bytes], reader)
        if get_format(path) == "volume":
            # A valid mask compresses by a factor of 1,000, so `nifti` limits the voxels instead.
            yield decompressed
            return
        validate_size = functools.partial(_validate_decompressed_size, path, compression)
        yield io.BufferedReader(limits.ExpansionGuard(decompressed, stream, validate_size))


def _validate_decompressed_size(path: paths.PathLike, compression: str) -> None:
    """Decompresses the file in constant memory, and raises InputError if it exceeds its limit."""
    import xopen

    with paths.open_bytes(path) as stream:
        file_bytes = limits.get_stream_size(stream)
        expanded_bytes = 0
        with xopen.xopen(stream, "rb", threads=0, format=compression) as reader:
            while block := reader.read(2**20):
                expanded_bytes += len(block)
                limits.validate_expansion(path, file_bytes, expanded_bytes)
