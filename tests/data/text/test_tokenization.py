"""Published tokenizers give the same tokens as they do in transformers."""

import pytest
from support.datasets import write_table
from support.text_files import load_text
from support.tiny_configs import make_classifier_config, resolve_workload

from crossbeam.data.text.tokenization import load_tokenizer

pytestmark = pytest.mark.slow

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("name", MODELS)
def test_token_ids_match_transformers(real_data, name):
    import transformers

    path = real_data / "wikitext-2-raw/wiki.valid.raw"
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    actual = load_text(path, tokenizer=load_tokenizer(name, {})).tokens[:].tolist()
    assert actual == reference(path.read_text())["input_ids"]


@pytest.mark.parametrize("name", MODELS)
def test_eos_id_matches_transformers(name):
    import transformers

    expected = transformers.AutoTokenizer.from_pretrained(name).eos_token_id
    assert load_tokenizer(name, {}).eos_id == expected


def test_encoder_tokenizes_spelling_of_padding_token_as_text(tmp_path):
    table = write_table(tmp_path / "a.csv", [("a <pad> b", 0), ("c", 1)])
    workload = resolve_workload(
        make_classifier_config(table, data__tokenizer="FacebookAI/roberta-base", data__holdout=0)
    )
    example = workload.mixture()[0][0]
    padding_id = 1
    assert padding_id not in example["tokens"]
    assert workload.readable(example) == "a <pad> b"
