"""Compares the special tokens and the truncation of text pairs with transformers'."""

import pytest

from crossbeam.data.text import tokenization

pytestmark = pytest.mark.slow

LONG_TEXT = "The quick brown fox jumps over the lazy dog, twice."
SHORT_TEXT = "Short one."
TEXT_LISTS = [[LONG_TEXT, SHORT_TEXT], [SHORT_TEXT, LONG_TEXT], [LONG_TEXT, LONG_TEXT], [LONG_TEXT]]


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_truncated_inputs_match_transformers(name):
    import transformers

    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer = tokenization.load_tokenizer(name, {})
    template = tokenizer.special_token_template
    for max_length in 9, 12, 17, 40:
        for texts in TEXT_LISTS:
            expected = hf_tokenizer(
                *texts, truncation=True, max_length=max_length, return_token_type_ids=True
            )
            tokens, segments, _ = template.build_inputs(tokenizer.encode(texts), max_length)
            assert tokens.tolist() == expected.input_ids
            assert segments.tolist() == expected.token_type_ids
