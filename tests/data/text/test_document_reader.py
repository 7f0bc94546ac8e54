"""Every file format gives the same documents, and an invalid file is rejected by name."""

import gzip
import json

import pandas as pd
import pytest
from support.text_files import load_text, read_documents

from crossbeam import InputError

DOCUMENTS = ["Première ligne.\nSecond line.", "日本語", "last"]


@pytest.fixture(scope="module")
def formats_directory(tmp_path_factory):
    """A directory that holds `DOCUMENTS` in each format."""
    directory = tmp_path_factory.mktemp("formats")
    (directory / "plain/sub").mkdir(parents=True)
    for name, text in zip(["a.txt", "b.TXT", "sub/c.txt"], DOCUMENTS, strict=True):
        (directory / "plain" / name).write_text(text, "utf-8-sig", newline="\r\n")
    for non_data_name in ".DS_Store", "._a.txt", "LICENSE":
        (directory / "plain" / non_data_name).write_bytes(b"\0\1")
    json_lines = "".join(json.dumps({"text": text, "id": 1}) + "\n" for text in DOCUMENTS)
    (directory / "rows.jsonl").write_text(json_lines.replace("\n", "\r\n\r\n"), "utf-8-sig")
    (directory / "rows.jsonl.gz").write_bytes(gzip.compress(json_lines.encode()))
    parquet = pd.DataFrame({"text": DOCUMENTS}).to_parquet()
    (directory / "rows.parquet").write_bytes(parquet)
    (directory / "rows.parquet.gz").write_bytes(gzip.compress(parquet))
    return directory


@pytest.mark.parametrize(
    "pattern",
    [
        "plain",
        "plain/**/*.[tT]??",
        "rows.jsonl",
        "rows.jsonl.gz",
        "rows.parquet",
        "rows.parquet.gz",
    ],
)
def test_every_format_gives_same_documents(formats_directory, pattern):
    assert read_documents(formats_directory / pattern) == DOCUMENTS


def test_files_are_read_in_sorted_order(tmp_path):
    for name in "bca":
        (tmp_path / f"{name}.txt").write_text(name)
    assert read_documents(tmp_path) == ["a", "b", "c"]
    assert read_documents(*(tmp_path / f"{name}.txt" for name in "cab")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b"\x89PNG\r\n", "not UTF-8 text"),
        ("a.txt", "text".encode("utf-16-le"), "NUL byte"),
        ("a.txt.gz", gzip.compress(b"text " * 100)[:-9], "not a complete gz file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3 is not JSON"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"txt": "b"}',
            "line 2 has no column 'text'.*did you mean txt",
        ),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' must be text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not UTF-8 text"),
        ("a.jsonl", b"[" * 10**5, "line 1 is not JSON"),
        ("a.parquet", b"PAR1 and no more", "not a readable Parquet file"),
    ],
    ids=range(10),
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_text(tmp_path / name)
