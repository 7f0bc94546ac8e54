"""The length in bytes of each token, from which bits per byte is computed."""

import pytest
from support.datasets import generate_text
from support.tiny_models import write_llama_checkpoint

from crossbeam.data.text import tokenization


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    model_directory = write_llama_checkpoint(tmp_path_factory.mktemp("tokenizer") / "llama")
    return tokenization.load_tokenizer(str(model_directory), {})


def test_byte_lengths_sum_to_the_text_length(tokenizer):
    text = " " + generate_text(500)
    (token_ids,) = tokenizer.encode([text])
    assert tokenizer.byte_lengths[token_ids].sum() == len(text)


def test_eos_token_has_no_bytes(tokenizer):
    assert tokenizer.byte_lengths[tokenizer.eos_id] == 0
