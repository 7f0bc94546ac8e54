"""Supervised fine-tuning on prompts and responses."""

import pytest
from support.tiny_configs import make_table_config, resolve_workload


@pytest.fixture
def workload(tmp_path):
    config = make_table_config("lm_finetune", tmp_path, data__label="reply", data__seq_len=8)
    return resolve_workload(config)


def format_tokens(token_ids):
    """Returns the bytes of `token_ids`, with a dot for padding and for EOS."""
    return bytes(token_ids.clip(ord("."), None).tolist())


def test_only_the_response_and_eos_are_targets(workload):
    (example,), truncated_count = workload.create_examples([("", ["abc", "XY"])])
    assert format_tokens(example["tokens"]) == b"abcXY"
    assert example["targets"].tolist() == [-1, -1, ord("X"), ord("Y"), 0]
    assert truncated_count == 0


@pytest.mark.parametrize(
    ("prompt", "response", "expected_tokens", "expected_targets"),
    [
        pytest.param("abcdefghij", "XY", b"efghijXY", b".....XY.", id="prompt"),
        pytest.param("abcdefgh", "STUVWXYZ", b"efghSTUV", b"...STUVW", id="both"),
    ],
)
def test_truncation_removes_prompt_start_then_response_end(
    workload, prompt, response, expected_tokens, expected_targets
):
    (example,), truncated_count = workload.create_examples([("", [prompt, response])])
    assert format_tokens(example["tokens"]) == expected_tokens
    assert format_tokens(example["targets"]) == expected_targets
    assert truncated_count == 1
