"""A document that is tokenized in chunks gets the same tokens as its full text."""

import json

import tokenizers
from support.datasets import generate_text
from support.text_files import load_text
from support.tiny_configs import make_finetune_config, resolve_workload
from support.tiny_models import write_llama_checkpoint

from crossbeam.data.text.tokenization import load_tokenizer


def test_chunked_tokenization_matches_full_text(tmp_path):
    text = generate_text(300_000).replace("\n ", "\n", 2000)
    (tmp_path / "a.txt").write_text(text)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([text], vocab_size=300, special_tokens=["<|endoftext|>"])
    expected = bpe.encode(text).ids
    bpe.enable_truncation(10)  # This setting is saved, and must have no effect.
    bpe.save(str(tmp_path / "tokenizer.json"))
    for tokenizer_path in tmp_path, tmp_path / "tokenizer.json":
        windows = load_text(tmp_path / "a.txt", tokenizer=load_tokenizer(str(tokenizer_path), {}))
        assert windows.tokens[:].tolist() == expected


def test_each_document_starts_with_exactly_one_bos(tmp_path):
    model = write_llama_checkpoint(tmp_path / "llama")
    texts = [generate_text(200_000).replace(" ", "\n", 30_000), "Paris", "<s>Rome"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    reference = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    first, second, third = (reference.encode(text).ids for text in texts)
    eos_id = 2
    (source,) = resolve_workload(make_finetune_config(model, tmp_path / "a.jsonl")).mixture()
    assert source.tokens[:].tolist() == [*first, eos_id, *second, eos_id, *third[1:]]
