"""The output of `crossbeam prepare`: a corpus that is tokenized once, and then read in place.

The sorted files are divided into parts of a `TokenStore`, which independent workers can write.
The worker that finds all parts complete writes the manifest. Any number of jobs and hosts can then
read the store.

Parts and manifests are named after the digests of their files. The store also caches those digests
under the files' stamps, so that a machine with an empty cache reads no text.

A stamp is a `FileStamp`: metadata, such as size and modification time, that changes with a file.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from crossbeam.data import file_hashes
from crossbeam.data.prefetch import MAX_CONCURRENT_REQUESTS, prefetch
from crossbeam.data.text.token_sequences import (
    DocumentIndex,
    TokenSequence,
    TokenWindows,
    concatenate_readers,
    parse_digests,
)
from crossbeam.data.text.token_store import SUMMARY_SUFFIX, TOKENS_SUFFIX, PartSummary, TokenStore
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.storage import checksummed_files, paths
from crossbeam.storage.content_hash import create_hasher, hash_json

STORE_DIRECTORY_NAME = ".crossbeam-tokens"
# Part of the name of each store's directory.
FORMAT_VERSION = 2
# Small files are grouped into parts of at least this size.
MIN_PART_BYTES = 2**23
BLOCK_TOKENS = 1024
# Up to this many tokens, a store has the same fingerprint as the unprepared text.
MAX_FULLY_HASHED_TOKENS = 2**35
HASH_CHUNK_TOKENS = 2**24
# With more documents than this, duplicates are detected only among entire parts.
MAX_INDEXED_DOCUMENTS = 10**7


class Manifest(TypedDict):
    """The description of a complete store."""

    parts: list[str]  # The key of each part.
    counts: list[int]  # The number of tokens to read from each part.
    documents: int  # The total document count.
    content: str  # The hash of all tokens.
    index: str  # The hash of the file that holds the `DocumentIndex` of all parts.


class PreparedStore:
    """The prepared tokens of a list of files, which may not have been written yet.

    Attributes:
        files: The text files, sorted.
        data_directory: The deepest directory that contains all of `files`.
        directory: The store's directory, which depends on the encoder but not on `files`.
    """

    def __init__(self, files: Sequence[str], encoder: DocumentEncoder, root: str = "") -> None:
        """Locates the store under `root`, or beside the files if `root` is empty."""
        common_prefix = os.path.commonprefix([file.rpartition("/")[0] + "/" for file in files])
        self.files = files
        self.data_directory = common_prefix.rpartition("/")[0]
        self._encoder = encoder
        self._root = root or f"{self.data_directory}/{STORE_DIRECTORY_NAME}"
        self.directory = self._get_directory(FORMAT_VERSION)
        self._store = TokenStore(self.directory, encoder, BLOCK_TOKENS)
        self._digests: dict[str, str] = {}

    @functools.cached_property
    def parts(self) -> list[list[str]]:
        """The files of each part."""
        parts: list[list[str]] = []
        part_bytes = 0
        for file, size, *_ in self._stamps.values():
            if not parts or part_bytes >= MIN_PART_BYTES:
                parts.append([])
                part_bytes = 0
            parts[-1].append(file)
            part_bytes += size
        return parts

    @functools.cached_property
    def file_digests(self) -> dict[str, str]:
        """The digest of each file. Only parts whose stamps changed after `prepare` are read."""
        if not self._load_digests(self.files):
            load_results = prefetch(
                lambda index: self._load_digests(self.parts[index]),
                range(len(self.parts)),
                MAX_CONCURRENT_REQUESTS,
            )
            unhashed_files = []
            for part, is_loaded in zip(self.parts, load_results, strict=True):
                if not is_loaded:
                    unhashed_files += part
            if unhashed_files:
                self._hash_files(unhashed_files)
        return {file: self._digests[file] for file in self.files}

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        """The manifest for the files' current content, or None if they are not prepared."""
        if not self._directory_exists(self.directory):
            return None
        manifest_key = self._get_manifest_key(list(self.file_digests))
        return self._read_entry(self._store.get_path(manifest_key, SUMMARY_SUFFIX))

    def is_outdated(self) -> bool:
        """Returns whether the store exists only in the previous format, which is not read."""
        has_previous = self._directory_exists(self._get_directory(FORMAT_VERSION - 1))
        return has_previous and not self._directory_exists(self.directory)

    def tokenize_part(self, files: Sequence[str]) -> bool:
        """Tokenizes `files`, one of `parts`. Returns False if the store already has that part.

        Raises:
            InputError: A file is not valid text, or changed while it was read.
        """
        paths.make_parent_directory(paths.resolve(self._get_digests_path(files)))
        has_stored_digests = self._load_digests(files)
        if not has_stored_digests:
            self._hash_files(files)
        key = self._get_part_key(files)
        has_summary = self._read_summary(key) is not None
        is_complete = has_summary and paths.exists(self._store.get_path(key, TOKENS_SUFFIX))
        if not is_complete:
            validate = functools.partial(self._validate_unchanged, files)
            self._store.write_part(key, files, validate_unchanged=validate, is_continuation=True)
        if not has_stored_digests:
            self._save_digests(files)
        return not is_complete

    def finalize_manifest(self) -> Manifest | None:
        """Returns the manifest, after writing it if necessary, or None if a part is incomplete."""

        def read_summary(index: int) -> PartSummary | None:
            if not self._load_digests(self.parts[index]):
                return None
            return self._read_summary(self._get_part_key(self.parts[index]))

        results = prefetch(read_summary, range(len(self.parts)), MAX_CONCURRENT_REQUESTS)
        summaries = [summary for summary in results if summary is not None]
        if len(summaries) < len(self.parts):
            return None
        self._save_digests(self.files)
        path = self._store.get_path(self._get_manifest_key(self.files), SUMMARY_SUFFIX)
        self.manifest = self._read_entry(path)
        if self.manifest is None:
            self.manifest = self._build_manifest(summaries)
            checksummed_files.write_entry(path, self.manifest)
        return self.manifest

    def load_windows(self, seq_len: int) -> TokenWindows:
        """Returns windows of `seq_len` targets over the tokens. The store must have a manifest."""
        assert self.manifest
        return TokenWindows(
            self._open_tokens(self.manifest["parts"], self.manifest["counts"]),
            seq_len,
            {"content": self.manifest["content"], "files": self.file_digests},
            self._store.read_index(self._get_manifest_key(self.files), self.manifest["index"]),
            remote=paths.is_remote(self.directory),
        )

    def _get_directory(self, format_version: int) -> str:
        return f"{self._root}/{hash_json([format_version, *self._encoder.cache_key])}"

    @staticmethod
    def _directory_exists(directory: str) -> bool:
        if directory.startswith(paths.HUB_DATASET_PREFIX):  # Nothing is written to the hub.
            return False
        with paths.translate_storage_errors(directory):
            return paths.exists(directory)

    def _read_entry(self, path: str) -> Any:
        """Returns the JSON value in `path`, or None if the file is missing or corrupt."""
        try:
            with paths.translate_storage_errors(self.directory):
                return checksummed_files.read_entry(paths.resolve(path))
        except NotADirectoryError:
            return None

    def _read_summary(self, key: str) -> PartSummary | None:
        return self._read_entry(self._store.get_path(key, SUMMARY_SUFFIX))

    def _get_relative_name(self, file: str) -> str:
        """Returns the name of `file` in keys. Hosts may mount the corpus at different paths."""
        return file[len(self.data_directory) :]

    def _get_part_key(self, files: Sequence[str]) -> str:
        # The key includes the names, so that no two workers write the same part.
        return hash_json([[self._get_relative_name(file), self._digests[file]] for file in files])

    def _get_manifest_key(self, files: Sequence[str]) -> str:
        return f"{self._get_part_key(files)}.all"

    @functools.cached_property
    def _stamps(self) -> dict[str, file_hashes.FileStamp]:
        return {stamp[0]: stamp for stamp in file_hashes.get_file_stamps(self.files)}

    def _get_digests_path(self, files: Sequence[str]) -> str:
        """Returns the path at which the digests of `files` are cached for their current stamps."""
        stamps = [[self._get_relative_name(file), *self._stamps[file][1:]] for file in files]
        return self._store.get_path(hash_json(stamps), ".digests")

    def _load_digests(self, files: Sequence[str]) -> bool:
        """Loads the cached digests of `files`, and returns False if there are none."""
        digests = self._read_entry(self._get_digests_path(files))
        if digests is None:
            return False
        self._digests.update(zip(files, digests, strict=True))
        return True

    def _save_digests(self, files: Sequence[str]) -> None:
        digests = [self._digests[file] for file in files]
        checksummed_files.write_entry(self._get_digests_path(files), digests)

    def _hash_files(self, files: Sequence[str]) -> None:
        file_hashes.wait_for_timestamp_tick([self._stamps[file] for file in files])
        self._digests.update(file_hashes.hash_files(files))

    def _validate_unchanged(self, files: Sequence[str]) -> None:
        """Raises InputError if one of `files` has changed. Equal stamps need no hashing."""
        if file_hashes.get_file_stamps(files) != [self._stamps[file] for file in files]:
            file_hashes.validate_unchanged({file: self._digests[file] for file in files})

    def _build_manifest(self, summaries: Sequence[PartSummary]) -> Manifest:
        """Returns the manifest, after writing the index of all parts' documents."""
        token_counts = [summary["tokens"] for summary in summaries]
        nonempty_indices = [index for index, count in enumerate(token_counts) if count]
        for index in nonempty_indices[:-1]:
            if summaries[index]["has_end_token"]:  # The next part starts with a separator.
                token_counts[index] -= 1
        keys = list(map(self._get_part_key, self.parts))
        content_hash = _hash_tokens(self._open_tokens(keys, token_counts), summaries)
        documents = self._merge_indexes(keys, summaries, token_counts)
        return Manifest(
            parts=keys,
            counts=token_counts,
            documents=sum(summary["documents"] for summary in summaries),
            content=content_hash,
            index=self._store.write_index(self._get_manifest_key(self.files), documents),
        )

    def _compute_part_bounds(self, token_counts: Sequence[int]) -> np.ndarray:
        """Returns the position at which each part starts, and then the end of the last one.

        Every part starts with a separator. The first one gets a negative position, so is not read.
        """
        bounds = np.cumsum([0, *token_counts])
        return bounds - len(self._encoder.separator_ids) if any(token_counts) else bounds

    def _merge_indexes(
        self, keys: Sequence[str], summaries: Sequence[PartSummary], token_counts: Sequence[int]
    ) -> DocumentIndex:
        """Returns the documents of all parts, or one entry per part if there are too many."""
        part_bounds = self._compute_part_bounds(token_counts)
        if sum(summary["documents"] for summary in summaries) > MAX_INDEXED_DOCUMENTS:
            part_hashes = parse_digests(summary["content"] for summary in summaries)
            return DocumentIndex(np.maximum(part_bounds, 0), part_hashes)
        starts = []
        hashes = []
        for key, summary, part_start in zip(keys, summaries, part_bounds[:-1], strict=True):
            documents = self._store.read_index(key, summary["index"])
            starts.append(documents.bounds[:-1] + part_start)
            hashes.append(documents.hashes)
        return DocumentIndex(np.concatenate([*starts, part_bounds[-1:]]), np.concatenate(hashes))

    def _open_tokens(self, keys: Sequence[str], token_counts: Sequence[int]) -> TokenSequence:
        part_bounds = self._compute_part_bounds(token_counts)
        read_tokens = concatenate_readers(list(map(self._store.open_part, keys)), part_bounds)
        return TokenSequence(read_tokens, [0], part_bounds[-1:])


def _hash_tokens(tokens: TokenSequence, summaries: Sequence[PartSummary]) -> str:
    """Returns the hash of `tokens`, or of the parts' hashes if there are too many to read."""
    hasher = create_hasher()
    if len(tokens) > MAX_FULLY_HASHED_TOKENS:
        hasher.update(hash_json([summary["content"] for summary in summaries]).encode())
    else:
        for start in range(0, len(tokens), HASH_CHUNK_TOKENS):
            hasher.update(tokens[start : start + HASH_CHUNK_TOKENS].tobytes())
    return hasher.hexdigest()
