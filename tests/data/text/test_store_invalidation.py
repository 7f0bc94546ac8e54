"""Cached tokens are identified by the content of their files, and are rebuilt if corrupt."""

import json
import os

import pytest
import tokenizers
from support.datasets import generate_text
from support.runs import read_training_result
from support.tagged_data import create_config, decode_source
from support.tiny_configs import make_tiny_config, resolve_workload
from support.training_tokens import read_training_tokens

import crossbeam
from crossbeam import InputError, cli
from crossbeam.data.text import document_reader, prepared_store


def read_training_text(config):
    return bytes(read_training_tokens(config)).decode()


def overwrite_preserving_timestamps(path, content):
    stat = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_store_distinguishes_files_with_equal_names_and_sizes(tmp_path):
    for seed, directory_name in enumerate("ab"):
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / "text.txt").write_text(generate_text(500, seed))
    changes = {"data__eval": f"{tmp_path}/b/text.txt", "data__store": f"{tmp_path}/store"}
    for _ in range(2):  # The second iteration reads what the first stored.
        workload = resolve_workload(make_tiny_config(tmp_path / "a/text.txt", **changes))
        (training_source,) = workload.mixture()
        assert decode_source(workload.eval_data()) == generate_text(500, 1)
        assert decode_source(training_source) == generate_text(500, 0)


@pytest.mark.parametrize("has_store_setting", [False, True])
def test_replaced_file_with_equal_size_and_mtime_is_tokenized_again(tmp_path, has_store_setting):
    path = tmp_path / "a.txt"
    path.write_text(generate_text(500, 0))
    store = str(tmp_path / "store") if has_store_setting else ""
    data_flags = [f"--config.data.train={path}", f"--config.data.store={store}"]
    cli.run_command(["prepare", "--config=lm_tiny", *data_flags])
    config = make_tiny_config(path, data__holdout=0, data__store=store)
    earlier_source = resolve_workload(config).mixture()[0]
    overwrite_preserving_timestamps(path, generate_text(500, 1).encode())
    assert read_training_text(config) == generate_text(500, 1)
    assert decode_source(earlier_source) == generate_text(500, 0)


@pytest.mark.parametrize("kind", ["text", "store"])
def test_edit_during_tokenization_leaves_no_stale_entry(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "a.txt"
    path.write_text(generate_text(500, 0))
    config = create_config(kind, tmp_path, path, data__holdout=0)
    read_text_chunks = document_reader.read_text_chunks

    def edit_and_read(*args):
        path.write_text(generate_text(501, 1))
        return read_text_chunks(*args)

    with monkeypatch.context() as patch:
        patch.setattr(document_reader, "read_text_chunks", edit_and_read)
        with pytest.raises(InputError, match=r"a\.txt changed"):
            read_training_tokens(config)
    path.write_text(generate_text(500, 0))
    assert read_training_text(config) == generate_text(500, 0)


def write_word_tokenizer(path, starts_with_end_token):
    """Writes a tokenizer in which "</s>" is 0, "a" is 1 and "b" is 2."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1, "b": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    if starts_with_end_token:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "</s> $A", special_tokens=[("</s>", 0)]
        )
    tokenizer.save(str(path))


@pytest.mark.parametrize("kind", ["text", "store"])
@pytest.mark.parametrize("starts_with_end_token", [False, True])
def test_trailing_end_token_is_not_duplicated(tmp_path, monkeypatch, kind, starts_with_end_token):
    monkeypatch.setattr(prepared_store, "MIN_PART_BYTES", 1)
    write_word_tokenizer(tmp_path / "tokenizer.json", starts_with_end_token)
    (tmp_path / "corpus").mkdir()
    for index, texts in enumerate([["a</s>", "b", "a a</s>"], ["b b"], ["a b</s>"]]):
        lines = [json.dumps({"text": text}) for text in texts]
        (tmp_path / f"corpus/{index}.jsonl").write_text("\n".join(lines))
    changes = {"data__tokenizer": f"{tmp_path}/tokenizer.json", "data__seq_len": 4}
    config = create_config(kind, tmp_path, tmp_path / "corpus", data__holdout=0, **changes)
    prefix = [0] if starts_with_end_token else []
    assert read_training_tokens(config) == [*prefix, 1, 0, 2, 0, 1, 1, 0, 2, 2, 0, 1, 2, 0]


@pytest.mark.parametrize("suffix", [".tokens", ".npz", ".json"])
def test_corrupt_token_cache_is_rebuilt(tmp_path, text, monkeypatch, suffix):
    monkeypatch.setenv("CROSSBEAM_CACHE", str(tmp_path / "cache"))
    crossbeam.train(make_tiny_config(text), tmp_path / "before")
    cache_file = next(tmp_path.glob("cache/tokens/*.json")).with_suffix(suffix)
    content = cache_file.read_bytes()
    first_half = content[: len(content) // 2]
    overwrite_preserving_timestamps(cache_file, first_half.ljust(len(content), b"\0"))
    crossbeam.train(make_tiny_config(text), tmp_path / "after")
    assert read_training_result(tmp_path / "after") == read_training_result(tmp_path / "before")
