"""Every data file that a setting names is read exactly once, or raises an error."""

import bz2
import functools
import gzip
import io
import json
import lzma

import pandas as pd
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import write_table
from support.tiny_configs import make_classifier_config, make_tiny_config, resolve_workload

import crossbeam
from crossbeam import InputError


def read_documents(path):
    """Returns the documents that a language model would train on."""
    config = make_tiny_config(path, data__holdout=0, data__seq_len=1)
    (source,) = resolve_workload(config).mixture()
    return bytes(source.tokens[:]).decode().split("\0")


def compress_zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def encode_with_pandas(write_frame, texts):
    buffer = io.BytesIO()
    write_frame(pd.DataFrame({"text": texts}), buffer)
    return buffer.getvalue()


def encode_json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def encode_json_list(texts):
    return json.dumps([{"text": text} for text in texts], indent=1).encode()


def encode_first_text(texts):
    return texts[0].encode()


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": compress_zstd,
}
PLAIN_TEXT_SUFFIXES = (".txt", ".md", ".py", "")
ENCODERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], encode_json_lines),
    ".JSON": encode_json_list,
    ".csv": functools.partial(encode_with_pandas, pd.DataFrame.to_csv),
    ".parquet": functools.partial(encode_with_pandas, pd.DataFrame.to_parquet),
    ".feather": functools.partial(encode_with_pandas, pd.DataFrame.to_feather),
    ".xlsx": functools.partial(encode_with_pandas, pd.DataFrame.to_excel),
    **dict.fromkeys(PLAIN_TEXT_SUFFIXES, encode_first_text),
}
TEXTS = st.lists(
    st.text("abé, \n", min_size=1).map(lambda text: f"a{text}z"), min_size=1, max_size=3
)
FILE_SPECS = st.tuples(st.sampled_from(list(ENCODERS)), st.sampled_from(list(COMPRESSORS)), TEXTS)


@settings(max_examples=30)
@given(st.lists(FILE_SPECS, min_size=1, max_size=5))
def test_directory_of_mixed_formats_yields_only_its_data_files(tmp_path_factory, file_specs):
    directory = tmp_path_factory.mktemp("mixed")
    for name in "LICENSE.txt", "README.md", "dataset_info.json", ".hidden.txt":
        (directory / name).write_text("no data")
    expected = []
    for index, (suffix, compression, texts) in enumerate(file_specs):
        path = directory / f"part{index}{suffix}{compression}"
        path.write_bytes(COMPRESSORS[compression](ENCODERS[suffix](texts)))
        file_documents = texts[:1] if suffix in PLAIN_TEXT_SUFFIXES else texts
        assert read_documents(path) == file_documents
        expected += file_documents
    assert read_documents(directory) == expected
    assert read_documents(directory / "*") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [("photo.png", b"text"), ("model.bin", b"\0\1"), ("a.txt.zst", compress_zstd(b"a" * 99)[:-3])],
)
def test_unreadable_file_in_directory_is_rejected_by_name(tmp_path, name, content):
    (tmp_path / "a.md").write_text("some text")
    (tmp_path / "b.txt").write_text("more")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_documents(tmp_path)


def test_train_logs_file_document_and_token_counts(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_bytes(encode_json_lines(["a" * 99, "b" * 100]))
    crossbeam.train(make_tiny_config(tmp_path / "a.jsonl", steps=0), tmp_path / "run")
    assert "1 file(s), 2 document(s) and 200 tokens" in capsys.readouterr().err


def test_compressed_copy_and_symbolic_link_are_read_once(tmp_path):
    (tmp_path / "a.txt").write_text("once")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"once"))
    (tmp_path / "b.txt").write_text("one")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"other"))
    (tmp_path / "0.txt").symlink_to("a.txt")
    (tmp_path / "loop").symlink_to(".")
    assert read_documents(tmp_path) == ["once", "one", "other"]


@pytest.fixture
def table_directory(tmp_path):
    """Three tables with four rows in total. Two of the tables have the same content."""
    write_table(tmp_path / "jan.csv", [("a", "x"), ("b", "y")])
    for name in "feb.json", "mar.ndjson":
        (tmp_path / name).write_text('{"text":"c","label":"x"}\n')
    return tmp_path


def test_tables_with_equal_content_and_different_names_are_both_read(table_directory):
    config = make_classifier_config(table_directory, data__holdout=0)
    assert len(resolve_workload(config).mixture()[0]) == 4


def test_text_file_among_tables_is_rejected(table_directory):
    (table_directory / "notes.txt").write_text("stray")
    with pytest.raises(InputError, match="notes.txt"):
        resolve_workload(make_classifier_config(table_directory)).mixture()
