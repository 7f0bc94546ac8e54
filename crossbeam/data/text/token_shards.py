"""Reads token shards in place, in the formats of llm.c, nanoGPT, NumPy and Megatron."""

import collections
import functools
import io
import itertools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data import cache_entries, file_hashes, formats
from crossbeam.data.prefetch import MAX_CONCURRENT_REQUESTS, prefetch
from crossbeam.data.text import shard_documents
from crossbeam.data.text.shard_blocks import ShardBlockReader
from crossbeam.data.text.token_sequences import (
    DocumentIndex,
    TokenReader,
    TokenSequence,
    TokenWindows,
    concatenate_readers,
    parse_digests,
)
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.errors import InputError
from crossbeam.storage import checksummed_files, disk_cache, paths
from crossbeam.storage.content_hash import hash_bytes, hash_json

# Part of each cache key.
CACHE_VERSION = 2
# A shard's size, and this many bytes from each of its ends, identify it in a fingerprint.
SAMPLE_BYTES = 2**14
# A source of up to this many bytes is hashed at startup. A larger one is hashed as it is read.
MAX_FULLY_HASHED_BYTES = 2**30

# The token type for each magic number and version.
LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
LLM_C_HEADER_BYTES = 1024
# The token type for each code in a Megatron index.
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The magic number, version, type code, sequence count and document count.
MEGATRON_HEADER = struct.Struct("<9sQBQQ")


class Shard(NamedTuple):
    """A shard's layout and identity. The cache stores these fields by position."""

    file: str
    dtype: str
    header_bytes: int
    token_count: int
    sample_digest: str  # The hash of the file's size and of `SAMPLE_BYTES` from each end.


class _Header(NamedTuple):
    dtype: str
    byte_count: int
    token_count: int | None  # None if the format does not store it.


def read_shard_headers(files: Sequence[str], vocab_size: int) -> list[Shard]:
    """Returns the layout of each shard. For remote shards, it is cached until a file changes.

    Args:
        files: The shards. A Megatron `.idx` file stands for the `.bin` file beside it.
        vocab_size: The bound on token ids, which also decides the type of a headerless shard.

    Raises:
        InputError: A file is not a valid shard, or starts with an id outside the vocabulary.
    """
    stamps = file_hashes.get_file_stamps(_list_shard_files(files))
    is_remote = paths.is_remote(files[0])
    cache_key = hash_json(["shards", CACHE_VERSION, stamps, vocab_size])
    cache_path = disk_cache.get_cache_directory("digests") / cache_key

    def read_shard(index: int) -> Shard:
        file, size = stamps[index][:2]
        return _read_shard(file, size, vocab_size)

    indices = range(len(stamps))
    with cache_entries.open_entry(cache_path) as cached_shards:
        if not is_remote:
            return list(map(read_shard, indices))
        if cached_shards is not None:
            return [Shard(*fields) for fields in cached_shards]
        shards = list(prefetch(read_shard, indices, MAX_CONCURRENT_REQUESTS))
        checksummed_files.write_entry(cache_path, shards)
        return shards


def load_windows(
    shards: Sequence[Shard], encoder: DocumentEncoder, vocab_size: int, seq_len: int
) -> TokenWindows:
    """Returns windows of `seq_len` targets over the concatenation of `shards`.

    Reading a window raises InputError if it holds an id that is not below `vocab_size`.
    """
    bounds = np.cumsum([0, *(shard.token_count for shard in shards)])
    sample_digests = {shard.file: shard.sample_digest for shard in shards}
    total_bytes = sum(shard.token_count * np.dtype(shard.dtype).itemsize for shard in shards)
    is_fully_hashed = total_bytes <= MAX_FULLY_HASHED_BYTES
    block_readers: list[ShardBlockReader] = []
    range_readers: list[Callable[[int, int], bytes]]
    if is_fully_hashed:
        range_readers = [functools.partial(paths.read_range, shard.file) for shard in shards]
        file_digests = file_hashes.hash_files(list(sample_digests))
    else:
        block_readers = _create_block_readers(shards, total_bytes)
        range_readers = [reader.read_range for reader in block_readers]
        file_digests = sample_digests
    raw_readers: list[TokenReader] = []
    validating_readers: list[TokenReader] = []
    for shard, read_range in zip(shards, range_readers, strict=True):
        raw_readers.append(functools.partial(_read_tokens, shard, read_range, None))
        validating_readers.append(functools.partial(_read_tokens, shard, read_range, vocab_size))
    raw_tokens = TokenSequence(concatenate_readers(raw_readers, bounds), [0], bounds[-1:])
    subdocuments = None
    if is_fully_hashed:
        subdocuments = _load_subdocuments(shards, raw_tokens, file_digests, encoder, vocab_size)
    return TokenWindows(
        TokenSequence(concatenate_readers(validating_readers, bounds), [0], bounds[-1:]),
        seq_len,
        {"content": hash_json(list(file_digests.values())), "files": sample_digests},
        DocumentIndex(bounds, parse_digests(file_digests.values())),
        remote=paths.is_remote(shards[0].file),
        subdocuments=subdocuments,
        read_raw=raw_tokens.read,
        checked_readers=block_readers,
    )


def _list_shard_files(files: Sequence[str]) -> list[str]:
    """Returns `files` with each `.idx` replaced by its `.bin`, and checks that all are shards."""
    shard_files = list(
        dict.fromkeys(
            f"{file[:-4]}.bin" if formats.get_suffix(file) == ".idx" else file for file in files
        )
    )
    for file in shard_files:
        if formats.get_format(file) != "tokens" or formats.strip_compression_suffix(file) != file:
            first_shard = next(name for name in shard_files if formats.get_format(name) == "tokens")
            comparison = "" if first_shard == file else f", unlike {first_shard}"
            raise InputError(
                f"{file} is not an uncompressed token shard{comparison}; "
                "keep shards in a separate directory from other files"
            )
        if file not in files and not paths.exists(file):
            raise InputError(f"{file[:-4]}.idx has no {file} beside it")
    return shard_files


def _read_shard(file: str, size: int, vocab_size: int) -> Shard:
    """Returns the layout of a shard of `size` bytes, after validating its size and first ids."""
    head = paths.read_range(file, 0, min(size, SAMPLE_BYTES))
    tail = paths.read_range(file, size - SAMPLE_BYTES, SAMPLE_BYTES) if size > SAMPLE_BYTES else b""
    dtype, header_bytes, token_count = _parse_header(file, head, tail, vocab_size)
    token_bytes = np.dtype(dtype).itemsize
    if token_count is None:
        token_count = -(-size // token_bytes)
    expected_size = header_bytes + token_count * token_bytes
    if size != expected_size:
        problem = "is truncated" if size < expected_size else "is longer than its header says"
        raise InputError(
            f"{file} {problem}: it has {size:,} bytes, and should have {expected_size:,}"
        )
    if not token_count:
        raise InputError(f"{file} holds no tokens")
    _validate_token_ids(file, np.frombuffer(head[header_bytes:], dtype), vocab_size)
    return Shard(file, dtype, header_bytes, token_count, hash_bytes(b"%d" % size + head + tail))


def _parse_header(file: str, head: bytes, tail: bytes, vocab_size: int) -> _Header:
    """Detects the shard's format from `head` and `tail`, its first and last bytes."""
    if head.startswith(b"\x93NUMPY"):
        return _parse_numpy_header(file, head)
    magic, version, token_count = struct.unpack("<iii", head[:12].ljust(12))
    if any(magic == llm_c_magic for llm_c_magic, _ in LLM_C_DTYPES):
        if (magic, version) not in LLM_C_DTYPES:
            raise InputError(f"{file} is an llm.c shard of the unknown version {version}")
        return _Header(LLM_C_DTYPES[magic, version], LLM_C_HEADER_BYTES, token_count)
    index_file = f"{file[:-4]}.idx"
    if file.endswith(".bin") and paths.exists(index_file):
        return _read_megatron_index(index_file)
    return _Header(_infer_dtype(head, tail, vocab_size), 0, None)


def _infer_dtype(head: bytes, tail: bytes, vocab_size: int) -> str:
    """Returns the type of a shard with no header. In a wide type, an id's upper bytes are zero."""
    sample = head if any(head) else tail  # Zeros are the same in every type.
    values_32_bit = np.frombuffer(sample[: len(sample) // 8 * 8], "<u4")
    if values_32_bit.any() and not values_32_bit[1::2].any():
        return "<i8"
    upper_halves = np.frombuffer(sample[: len(sample) // 4 * 4], "<u2")[1::2]
    fits_32_bit = len(upper_halves) > 0 and upper_halves.max() <= vocab_size >> 16
    if fits_32_bit and (any(sample) or vocab_size > 2**16):
        return "<u4"
    return "<u2"


def _parse_numpy_header(file: str, head: bytes) -> _Header:
    stream = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        raise InputError(f"{file} has a corrupt header: {error}") from None
    if dtype.kind not in "iu" or (is_fortran_order and len(shape) > 1):
        raise InputError(f"{file} must hold integers in C order to be tokens, not {dtype}")
    return _Header(dtype.str, stream.tell(), math.prod(shape))


def _read_megatron_index(index_file: str) -> _Header:
    """Returns the layout of a Megatron shard, whose last sequence gives its token count.

    The index holds a header, each sequence's length as int32, and each one's byte offset as int64.
    """
    header = paths.read_range(index_file, 0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size)
    magic, version, dtype_code, sequence_count, _ = MEGATRON_HEADER.unpack(header)
    is_megatron = (magic, version) == (b"MMIDIDX\0\0", 1)
    if not (is_megatron and dtype_code in MEGATRON_DTYPES and 0 < sequence_count < 2**40):
        raise InputError(f"{index_file} is not the index of a Megatron shard of tokens")
    lengths_end = MEGATRON_HEADER.size + 4 * sequence_count
    last_length = paths.read_range(index_file, lengths_end - 4, 4)
    last_offset = paths.read_range(index_file, lengths_end + 8 * (sequence_count - 1), 8)
    if len(last_offset) < 8:
        raise InputError(f"{index_file} is truncated")
    dtype = MEGATRON_DTYPES[dtype_code]
    last_start = int.from_bytes(last_offset, "little") // np.dtype(dtype).itemsize
    return _Header(dtype, 0, last_start + int.from_bytes(last_length, "little"))


def _validate_token_ids(file: str, ids: np.ndarray, vocab_size: int) -> None:
    if not len(ids):
        return
    if ids.max() >= vocab_size:
        invalid_id = ids.max()
    elif ids.dtype.kind == "i" and ids.min() < 0:
        invalid_id = ids.min()
    else:
        return
    raise InputError(
        f"{file} holds the token id {invalid_id}, outside the vocabulary of {vocab_size}; "
        "set data.tokenizer to the shards' tokenizer"
    )


def _read_tokens(
    shard: Shard,
    read_range: Callable[[int, int], bytes],
    vocab_size: int | None,
    start: int,
    stop: int,
) -> np.ndarray:
    """Returns the shard's tokens from `start` up to `stop`, validated if `vocab_size` is given."""
    token_bytes = np.dtype(shard.dtype).itemsize
    byte_count = (stop - start) * token_bytes
    content = read_range(shard.header_bytes + start * token_bytes, byte_count)
    if len(content) < byte_count:
        raise InputError(f"{shard.file} has been truncated since the run started")
    ids = np.frombuffer(content, shard.dtype)
    if vocab_size is not None:
        _validate_token_ids(shard.file, ids, vocab_size)
    return ids


def _load_subdocuments(
    shards: Sequence[Shard],
    tokens: TokenSequence,
    file_digests: Mapping[str, str],
    encoder: DocumentEncoder,
    vocab_size: int,
) -> DocumentIndex:
    """Returns the documents inside `shards`, which hold `tokens`. The result is cached."""

    def index_shards() -> cache_entries.Arrays:
        shard_bounds = np.cumsum([0, *(shard.token_count for shard in shards)])
        starts = []
        hashes = []
        for start, stop in itertools.pairwise(shard_bounds):
            shard_tokens = tokens.select_range(start, stop)
            documents = shard_documents.index_documents(shard_tokens, encoder, vocab_size)
            starts.append(start + documents.bounds[:-1])
            hashes.append(documents.hashes)
        file_hashes.validate_unchanged(file_digests)
        bounds = np.concatenate([*starts, shard_bounds[-1:]])
        return {"bounds": bounds, "hashes": np.concatenate(hashes)}

    layouts = [[file_digests[shard.file], shard.dtype] for shard in shards]
    cache_key = ["documents", CACHE_VERSION, layouts, encoder.cache_key, vocab_size]
    return DocumentIndex(**cache_entries.load_or_compute(cache_key, index_shards))


def _create_block_readers(shards: Sequence[Shard], total_bytes: int) -> list[ShardBlockReader]:
    stamps = file_hashes.get_file_stamps([shard.file for shard in shards])
    digest_counts = collections.Counter[str]()
    readers = []
    for shard, stamp in zip(shards, stamps, strict=True):
        # Shards with equal digests may differ between their ends, so each needs its own key.
        digest_counts[shard.sample_digest] += 1
        key = f"{shard.sample_digest}/{digest_counts[shard.sample_digest]}"
        reader = ShardBlockReader(stamp, key, total_bytes)
        reader.hash_blocks_within_budget()
        readers.append(reader)
    return readers
