"""Loads the tokens of a list of files: from shards, a prepared store or this machine's cache."""

import functools
import logging
import os
from collections.abc import Collection, Mapping, Sequence

import jax

from crossbeam.data import file_hashes, files, formats
from crossbeam.data.text import document_reader, token_cache, token_shards
from crossbeam.data.text.prepared_store import PreparedStore
from crossbeam.data.text.token_sequences import TokenWindows
from crossbeam.data.text.token_stream import DocumentEncoder

log = logging.getLogger(__name__)


def list_text_files(patterns: Sequence[str]) -> list[str]:
    """Returns the text files, tables and token shards that these paths or globs name, sorted."""
    return files.expand_paths(patterns, document_reader.TEXT_FORMATS | {"tokens"}, "text")


def contains_shards(file_paths: Sequence[str]) -> bool:
    """Returns whether any of the files is a token shard."""
    return any(formats.get_format(file) == "tokens" for file in file_paths)


class TextSourceLoader:
    """Loads one source, and tokenizes it first if necessary."""

    def __init__(
        self, file_paths: Sequence[str], encoder: DocumentEncoder, store_root: str, vocab_size: int
    ) -> None:
        """Reads nothing yet.

        Args:
            file_paths: The source's files, from `list_text_files`.
            encoder: Converts text files to tokens.
            store_root: The value of `data.store`.
            vocab_size: The bound on the token ids in shards.
        """
        self._files = file_paths
        self._encoder = encoder
        self._store_root = store_root
        self._vocab_size = vocab_size

    @functools.cached_property
    def file_digests(self) -> dict[str, str]:
        """A digest of each file. A shard's covers only its size and its two ends."""
        if self._shards:
            return {shard.file: shard.sample_digest for shard in self._shards}
        if self._prepared_store:
            return self._prepared_store.file_digests
        return file_hashes.hash_files(self._files)

    def find_duplicate_files(self, other_digests: Mapping[str, str]) -> set[str]:
        """Returns the files that equal a file of another source, given its `file_digests`."""
        known_digests = set(other_digests.values())
        candidates = [file for file, digest in self.file_digests.items() if digest in known_digests]
        if not self._shards or not candidates:
            return set(candidates)
        # Shards with equal digests may differ between their ends, so they are hashed in full.
        candidate_digests = {self.file_digests[file] for file in candidates}
        other_files = [file for file in other_digests if other_digests[file] in candidate_digests]
        other_hashes = set(file_hashes.hash_files(other_files).values())
        candidate_hashes = file_hashes.hash_files(candidates)
        return {file for file in candidates if candidate_hashes[file] in other_hashes}

    def load_windows(self, seq_len: int, excluded_files: Collection[str] = ()) -> TokenWindows:
        """Returns windows of `seq_len` targets over the source's tokens.

        Args:
            seq_len: The number of targets in a window.
            excluded_files: Files to omit. A prepared store includes them nevertheless, so the
                caller must also remove their documents.
        """
        if self._shards:
            shards = [shard for shard in self._shards if shard.file not in excluded_files]
            return token_shards.load_windows(shards, self._encoder, self._vocab_size, seq_len)
        if self._prepared_store:
            log.debug("Reading the tokens in %s.", self._prepared_store.directory)
            return self._prepared_store.load_windows(seq_len)
        file_digests = {
            file: digest for file, digest in self.file_digests.items() if file not in excluded_files
        }
        return token_cache.load_windows(file_digests, self._encoder, seq_len)

    @functools.cached_property
    def _shards(self) -> list[token_shards.Shard]:
        if not contains_shards(self._files):
            return []
        return token_shards.read_shard_headers(self._files, self._vocab_size)

    @functools.cached_property
    def _prepared_store(self) -> PreparedStore | None:
        """The complete store of the files, or None if they go in this machine's cache.

        A missing store is written now if `data.store` is set, or if several hosts share a cache.
        """
        store = PreparedStore(self._files, self._encoder, self._store_root)
        if store.manifest:
            return store
        if not self._store_root:
            if store.is_outdated():
                log.warning(
                    "An earlier release prepared %s, so its tokens are not used; "
                    "run crossbeam prepare again.",
                    store.data_directory,
                )
            shared_cache = os.environ.get("CROSSBEAM_SHARED_CACHE")
            if not shared_cache or jax.process_count() == 1:
                return None
            # The primary host runs first and tokenizes, so the other hosts read no text.
            store = PreparedStore(self._files, self._encoder, f"{shared_cache}/prepared")
            if store.manifest:
                return store
        for part_number, part in enumerate(store.parts, 1):
            if store.tokenize_part(part):
                log.info("Tokenized part %d of %d.", part_number, len(store.parts))
        store.finalize_manifest()
        return store
