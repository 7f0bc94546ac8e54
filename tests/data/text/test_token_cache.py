"""The machine's token cache is keyed by content, and rebuilds an entry that is corrupt."""

import os

import pytest
from support.text_files import load_text, read_documents

from crossbeam import InputError
from crossbeam.data.text.tokenization import ByteTokenizer

TEXT = "some text"


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture
def tokens_file(tmp_path, monkeypatch, text_file):
    """The cached tokens of `text_file`, in a cache that holds nothing else."""
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "cache"))
    load_text(text_file)
    (path,) = (tmp_path / "cache/tokens").glob("*.tokens")
    return path


def corrupt_block(tokens_file):
    tokens_file.write_bytes(tokens_file.read_bytes().replace(b"some", b"junk"))


def test_files_with_equal_content_share_one_entry(tmp_path, tokens_file):
    inode = tokens_file.stat().st_ino
    (tmp_path / "b.txt").write_text(TEXT)
    assert read_documents(tmp_path / "b.txt") == [TEXT]
    assert tokens_file.stat().st_ino == inode
    assert list(tokens_file.parent.glob("*.tokens")) == [tokens_file]


def test_truncated_entry_is_rebuilt(text_file, tokens_file):
    os.truncate(tokens_file, 4)
    assert read_documents(text_file) == [TEXT]


def test_entry_without_summary_is_rebuilt(text_file, tokens_file):
    corrupt_block(tokens_file)
    tokens_file.with_suffix(".json").unlink()
    assert read_documents(text_file) == [TEXT]


def test_corrupt_block_is_rebuilt_when_read(text_file, tokens_file):
    corrupt_block(tokens_file)
    assert read_documents(text_file) == [TEXT]
    assert tokens_file.read_bytes().startswith(TEXT.encode())


def test_corrupt_block_is_not_rebuilt_from_changed_text(text_file, tokens_file):
    windows = load_text(text_file)
    corrupt_block(tokens_file)
    text_file.write_text("other text")
    with pytest.raises(InputError, match=r"a\.txt changed"):
        windows.tokens[:]


def test_edit_that_preserves_size_and_mtime_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2e10)  # Only the digests of old files are cached.
    path = tmp_path / "a.txt"
    path.write_text("before")
    stat = path.stat()
    assert read_documents(path) == ["before"]
    while path.stat().st_ctime == stat.st_ctime:
        path.write_text("after!")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read_documents(path) == ["after!"]


def test_empty_local_cache_is_filled_from_shared_cache(tmp_path, monkeypatch, text_file):
    monkeypatch.setenv("CROSSBEAM_SHARED_CACHE", str(tmp_path / "shared"))
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "first"))
    assert read_documents(text_file) == [TEXT]
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(ByteTokenizer, "encode", None)
    assert read_documents(text_file) == [TEXT]
