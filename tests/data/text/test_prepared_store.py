"""Training reads the store that `crossbeam prepare` writes, unless it is stale or corrupt."""

import json
import os
import random

import numpy as np
import pytest
from support.datasets import generate_text
from support.tagged_data import decode_source
from support.tiny_configs import make_tiny_config, resolve_workload

from crossbeam import InputError, cli
from crossbeam.data import file_hashes
from crossbeam.data.text import document_reader, prepared_store

TOKEN_FILES = ".crossbeam-tokens/*/*.tokens"


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """A directory of JSON lines files that fill several parts. Every fourth file is blank."""
    monkeypatch.setattr(prepared_store, "MIN_PART_BYTES", 3000)
    directory = tmp_path / "corpus"
    directory.mkdir()
    rng = random.Random(0)
    for file_index in range(9):
        row_count = 5 if file_index % 4 else 0
        rows = [
            {"text": generate_text(rng.randint(1, 900), seed=9 * file_index + row_index)}
            for row_index in range(row_count)
        ]
        (directory / f"{file_index}.jsonl").write_text("\n".join(map(json.dumps, rows)) or "\n")
    return directory


@pytest.fixture
def edited_corpus(corpus):
    """The corpus after `prepare`, and after a later edit of one file."""
    run_prepare(corpus)
    file = corpus / "5.jsonl"
    file.write_text(file.read_text().replace("fox", "cat"))
    return corpus


def run_prepare(corpus):
    cli.run_command(["prepare", "--config=lm_tiny", f"--config.data.train={corpus}"])


def read_examples(corpus):
    """Returns the fingerprint and all examples of the training source, and of the holdout."""
    workload = resolve_workload(make_tiny_config(corpus))
    return [
        (source.fingerprint, np.stack([source[index] for index in range(len(source))]).tolist())
        for source in (workload.mixture()[0], workload.eval_data())
    ]


def test_store_gives_same_examples_without_reading_text(corpus, monkeypatch):
    expected = read_examples(corpus)
    run_prepare(corpus)
    assert len(list(corpus.glob(TOKEN_FILES))) > 2
    monkeypatch.setenv("CROSSBEAM_CACHE", str(corpus.parent / "empty"))
    monkeypatch.setattr(document_reader, "read_text_chunks", None)
    monkeypatch.setattr(file_hashes, "_hash_file", None)
    assert read_examples(corpus) == expected


def test_store_is_not_used_after_text_changes(edited_corpus):
    (source,) = resolve_workload(make_tiny_config(edited_corpus)).mixture()
    assert "cat" in decode_source(source)


def test_prepare_tokenizes_only_changed_part(edited_corpus, capsys):
    capsys.readouterr()
    run_prepare(edited_corpus)
    assert capsys.readouterr().err.count("Tokenized part") == 1


def test_corrupt_block_error_names_file(corpus):
    run_prepare(corpus)
    path = max(corpus.glob(TOKEN_FILES), key=os.path.getsize)
    path.write_bytes(path.read_bytes().replace(b"fox", b"fix", 1))
    with pytest.raises(InputError, match=f"{path.name} is corrupt"):
        read_examples(corpus)
