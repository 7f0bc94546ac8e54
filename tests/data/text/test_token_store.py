"""The format that the cache and prepared stores share, read with and without a memory map."""

import itertools
import os
from pathlib import Path

import pytest

from crossbeam.data.text.token_store import TOKENS_SUFFIX, CorruptTokenStoreError, TokenStore
from crossbeam.data.text.token_stream import DocumentEncoder
from crossbeam.data.text.tokenization import ByteTokenizer

TEXT = b"0123456789"

pytestmark = pytest.mark.parametrize("memory_map", [False, True])


@pytest.fixture
def store(tmp_path):
    """A store whose part `key` holds `TEXT` in three blocks."""
    (tmp_path / "a.txt").write_bytes(TEXT)
    store = TokenStore(str(tmp_path), DocumentEncoder(ByteTokenizer(), "text"), block_tokens=4)
    store.write_part("key", [str(tmp_path / "a.txt")], validate_unchanged=lambda: None)
    return store


def test_reader_returns_every_range(store, memory_map):
    read_tokens = store.open_part("key", memory_map)
    for start, stop in itertools.combinations(range(len(TEXT) + 1), 2):
        assert read_tokens(start, stop).tobytes() == TEXT[start:stop]


def test_corrupt_block_fails_only_reads_that_include_it(store, memory_map):
    path = Path(store.get_path("key", TOKENS_SUFFIX))
    path.write_bytes(path.read_bytes().replace(b"4567", b"4x67"))
    read_tokens = store.open_part("key", memory_map)
    assert read_tokens(0, 4).tobytes() == TEXT[:4]
    with pytest.raises(CorruptTokenStoreError, match=r"key\.tokens is corrupt"):
        read_tokens(3, 5)


@pytest.mark.parametrize("remaining_tokens", [0, 8, 9])
def test_truncated_file_is_detected(store, memory_map, remaining_tokens):
    os.truncate(store.get_path("key", TOKENS_SUFFIX), store.compute_file_size(remaining_tokens))
    with pytest.raises(CorruptTokenStoreError):
        store.open_part("key", memory_map)(0, len(TEXT))
