"""Reads the safetensors files of a Hugging Face model.

Tensor names, shapes and single rows come from range requests, so that estimating a run's memory
downloads no weights. A tensor is named without the prefix of the model's body, which a checkpoint
may omit.
"""

import itertools
import json
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
import safetensors

from crossbeam.data import file_hashes
from crossbeam.errors import InputError
from crossbeam.storage import bucket_cache, hub, paths

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
FLOAT_DTYPES = {
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(jnp.bfloat16),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
LENGTH_BYTES = 8  # A file starts with the length of its JSON header.
MAX_HEADER_BYTES = 10**8
COMPARISON_CHUNK_ROWS = 4096


class TensorSlice(Protocol):
    """A tensor that is read from its file only when it is indexed."""

    def __getitem__(self, index: slice | tuple[slice, ...], /) -> np.ndarray: ...


class TensorInfo(NamedTuple):
    """A tensor's entry in the header of a safetensors file."""

    stored_name: str
    file: str
    dtype: str
    shape: list[int]
    offset: int  # Of its first byte in the file.


class HfCheckpoint:
    """The tensors of a pretrained model, which are downloaded only when they are opened.

    Attributes:
        source: The model's directory or hub name.
        body_prefix: The prefix that `normalize_name` removes.
        files: The names of the inspected shards.
        tensors: The tensors in those shards, by normalized name.
    """

    def __init__(self, source: str, body_prefix: str, names: Collection[str] | None = None) -> None:
        """Reads the header of every shard or, given `names`, of those that contain these tensors.

        Raises:
            InputError: A file is missing or corrupt, or two tensors have one normalized name and
                different values.
        """
        self.source = source
        self.body_prefix = body_prefix
        self.files = self._list_shards(names)
        self.tensors: dict[str, TensorInfo] = {}
        self._local_paths: dict[str, str] = {}
        self._bucket_digests: dict[str, str] = {}
        self._handles: dict[str, safetensors.safe_open] = {}
        for file in self.files:
            for tensor in self._read_header(file):
                self._add_tensor(tensor)

    def normalize_name(self, name: str) -> str:
        """Returns a tensor's name without the body's prefix, and in its current spelling."""
        name = re.sub(r"\.gamma$", ".weight", name)
        name = re.sub(r"\.beta$", ".bias", name)
        return name.removeprefix(f"{self.body_prefix}.")

    def open_tensor(self, tensor: TensorInfo) -> TensorSlice:
        """Downloads the tensor's file if needed, and maps it into memory."""
        self._get_dtype(tensor)  # Rejects a quantized tensor before any download.
        if tensor.file not in self._handles:
            try:
                handle = safetensors.safe_open(self._fetch_to_disk(tensor.file), "numpy")
            except safetensors.SafetensorError as error:
                raise self._create_corruption_error(tensor.file, error) from None
            self._handles[tensor.file] = handle
        return self._handles[tensor.file].get_slice(tensor.stored_name)

    def are_equal(self, first: TensorInfo, second: TensorInfo) -> bool:
        """Returns whether two tensors have the same shape and values."""
        if first.shape != second.shape:
            return False
        first_slice = self.open_tensor(first)
        second_slice = self.open_tensor(second)
        row_count = first.shape[0]
        for start in range(0, row_count, COMPARISON_CHUNK_ROWS):
            rows = slice(start, min(row_count, start + COMPARISON_CHUNK_ROWS))
            if not np.array_equal(np.float32(first_slice[rows]), np.float32(second_slice[rows])):
                return False
        return True

    def read_rows(self, tensor: TensorInfo, indices: Sequence[int]) -> np.ndarray:
        """Returns rows of a matrix in float32, with one request for each consecutive range."""
        dtype = self._get_dtype(tensor)
        row_bytes = tensor.shape[1] * dtype.itemsize
        contents = []
        # Within a consecutive range, a row minus its position in `indices` is constant.
        for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            rows = [row for _, row in group]
            start = tensor.offset + rows[0] * row_bytes
            contents.append(self._read_bytes(tensor.file, start, len(rows) * row_bytes))
        return np.frombuffer(b"".join(contents), dtype).reshape(len(indices), -1).astype(np.float32)

    def compute_digests(self) -> dict[str, str]:
        """Returns the content hash of each file of a model in a directory or a bucket."""
        local_paths = {file: self._fetch_to_disk(file) for file in self.files}
        unhashed_files = [file for file in self.files if file not in self._bucket_digests]
        hashes_by_path = file_hashes.hash_files([local_paths[file] for file in unhashed_files])
        return self._bucket_digests | {
            file: hashes_by_path[local_paths[file]] for file in unhashed_files
        }

    def _list_shards(self, names: Collection[str] | None) -> list[str]:
        """Returns the safetensors files that hold the tensors `names`, or all files for None."""
        if self._has_single_file():
            return [SINGLE_FILE]
        index = hub.fetch_json(self.source, INDEX_FILE)
        if index is None:
            raise InputError(
                f"init_from: {self.source} has no {SINGLE_FILE}, and pickled weights are never read"
            )
        try:
            shards = {
                os.path.basename(file)
                for name, file in index["weight_map"].items()
                if names is None or self.normalize_name(name) in names
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise self._create_corruption_error(INDEX_FILE, repr(error)) from None
        return sorted(shards)

    def _has_single_file(self) -> bool:
        """Returns whether the weights are in `SINGLE_FILE`, and not in indexed shards."""
        files = hub.list_files(self.source)
        if SINGLE_FILE in files:
            return True
        if INDEX_FILE in files:
            return False
        # A mirror may list no files.
        return hub.read_range(self.source, SINGLE_FILE, 0, LENGTH_BYTES) is not None

    def _read_header(self, file: str) -> list[TensorInfo]:
        length = int.from_bytes(self._read_bytes(file, 0, LENGTH_BYTES), "little")
        if not 0 < length <= MAX_HEADER_BYTES:
            raise self._create_corruption_error(file, f"its header has length {length}")
        content = self._read_bytes(file, LENGTH_BYTES, length)
        data_start = LENGTH_BYTES + length
        try:
            return [
                TensorInfo(
                    stored_name=name,
                    file=file,
                    dtype=entry["dtype"],
                    shape=entry["shape"],
                    offset=data_start + entry["data_offsets"][0],
                )
                for name, entry in json.loads(content).items()
                if name != "__metadata__"
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._create_corruption_error(file, repr(error)) from None

    def _add_tensor(self, tensor: TensorInfo) -> None:
        """Registers `tensor`. A second tensor with the same normalized name must be a copy."""
        other = self.tensors.setdefault(self.normalize_name(tensor.stored_name), tensor)
        if other is tensor:
            return
        is_copy = len(tensor.shape) > 0 and self.are_equal(other, tensor)
        if not is_copy:
            raise InputError(
                f"init_from: {self.source} has two values for one weight, {other.stored_name} in "
                f"{other.file} and {tensor.stored_name} in {tensor.file}; remove one"
            )

    def _read_bytes(self, file: str, start: int, size: int) -> bytes:
        content = hub.read_range(self.source, file, start, size)
        if content is None:
            raise self._create_missing_file_error(file)
        if len(content) != size:
            raise self._create_corruption_error(file, "it is truncated")
        return content

    def _fetch_to_disk(self, file: str) -> str:
        """Returns a local path of `file`, after downloading it if necessary."""
        if file not in self._local_paths:
            path = hub.fetch_file(self.source, file)
            if path is None:
                raise self._create_missing_file_error(file)
            if paths.is_remote(path):
                path, self._bucket_digests[file] = bucket_cache.fetch_copy(path)
            self._local_paths[file] = os.fspath(path)
        return self._local_paths[file]

    def _get_dtype(self, tensor: TensorInfo) -> np.dtype:
        if tensor.dtype not in FLOAT_DTYPES:
            raise InputError(
                f"init_from: in {self.source}, {tensor.stored_name} has type {tensor.dtype}, but "
                f"only {', '.join(FLOAT_DTYPES)} are implemented; use an unquantized checkpoint"
            )
        return FLOAT_DTYPES[tensor.dtype]

    def _create_missing_file_error(self, file: str) -> InputError:
        return InputError(f"init_from: {self.source} has no {file}, which {INDEX_FILE} lists")

    def _create_corruption_error(self, file: str, reason: object) -> InputError:
        return InputError(f"{self.source}/{file} is corrupt: {reason}")


def validate_no_adapter(source: str) -> None:
    """Raises InputError if `source` has a PEFT adapter, which transformers would apply."""
    files = hub.list_files(source)
    for file in ADAPTER_FILES:
        if file in files:
            raise InputError(
                f"init_from: {source} has {file}, and PEFT adapters are not loaded; merge the "
                "adapter with PEFT's merge_and_unload, or name the base model or the run"
            )
