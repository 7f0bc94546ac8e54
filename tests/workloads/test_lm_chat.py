"""Supervised fine-tuning on conversations."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from support.datasets import write_table
from support.post_training import (
    PROMPT_RESPONSE_PAIRS,
    decode_bytes,
    make_chat_config,
    make_messages,
    read_training_examples,
    write_conversations,
    write_jsonl,
    write_pair_conversations,
)
from support.tiny_configs import resolve_workload
from support.tiny_models import create_random_module
from support.trained_runs import train_chat_model

from crossbeam import InputError

CONVERSATIONS = [
    make_messages(f"Say\n\n{prompt}", response) for prompt, response in PROMPT_RESPONSE_PAIRS
]


def test_only_assistant_turns_and_their_ends_are_targets(tmp_path):
    path = write_conversations(tmp_path / "chats.jsonl", [make_messages("a", "é", "b", "c")])
    (example,) = read_training_examples(path)
    expected_text = "User:\na\n\nAssistant:\né\0\n\nUser:\nb\n\nAssistant:\nc\0\n"
    assert decode_bytes(example["tokens"]) == expected_text
    assert decode_bytes(example["targets"]) == "é\0\n\nc\0\n\n"


def write_sharegpt(directory):
    rows = []
    for user, assistant in CONVERSATIONS:
        turns = [
            {"from": "human", "value": user["content"]},
            {"from": "gpt", "value": assistant["content"]},
        ]
        rows.append({"conversations": turns})
    return write_jsonl(directory / "sharegpt.jsonl", rows)


def write_parquet(directory):
    path = directory / "messages.parquet"
    pd.DataFrame({"messages": CONVERSATIONS}).to_parquet(path)
    return path


def write_alpaca_csv(directory):
    rows = [("Say", *pair) for pair in PROMPT_RESPONSE_PAIRS]
    return write_table(directory / "alpaca.csv", rows, "Instruction,Input,Output")


def write_messages_csv(directory):
    rows = [[json.dumps(messages)] for messages in CONVERSATIONS]
    return write_table(directory / "messages.csv", rows, "messages")


@pytest.fixture(scope="module")
def jsonl_examples(tmp_path_factory):
    path = tmp_path_factory.mktemp("jsonl") / "messages.jsonl"
    return read_training_examples(write_conversations(path, CONVERSATIONS))


@pytest.mark.parametrize(
    "write_data", [write_sharegpt, write_parquet, write_alpaca_csv, write_messages_csv]
)
def test_data_format_does_not_change_the_examples(tmp_path, jsonl_examples, write_data):
    assert read_training_examples(write_data(tmp_path)) == jsonl_examples


def test_packing_does_not_change_the_total_loss(tmp_path):
    path = write_pair_conversations(tmp_path / "chats.jsonl")
    workload = resolve_workload(make_chat_config(path))
    model = create_random_module(lambda: workload.model(nnx.Rngs(0)))

    def compute_total_loss(examples):
        return jax.jit(workload.loss)(model, workload.collate(examples))["loss"].total.sum()

    packed = read_training_examples(path, data__seq_len=64)
    unpacked = read_training_examples(path, data__seq_len=32)
    assert (len(packed), len(unpacked)) == (2, 4)
    np.testing.assert_allclose(compute_total_loss(packed), compute_total_loss(unpacked), rtol=1e-5)


def test_truncated_and_omitted_conversations_are_reported(tmp_path, caplog):
    conversations = [make_messages("a", "b" * 99), make_messages("a" * 99, "b"), make_messages("a")]
    path = write_conversations(tmp_path / "chats.jsonl", conversations)
    with caplog.at_level("INFO", "crossbeam"):
        assert len(read_training_examples(path)) == 1
    assert "2 texts in 3 training rows were truncated" in caplog.text
    assert "2 conversations, such as" in caplog.text
    assert "chats.jsonl line 2" in caplog.text


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ raise_exception('No system.') }}", "No system."),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "no special token"),
        ("{% if %}", "can't be read"),
    ],
)
def test_invalid_template_is_rejected(tmp_path, template, error):
    template_path = tmp_path / "template.jinja"
    template_path.write_text(template)
    path = write_conversations(tmp_path / "chats.jsonl", [make_messages("a", "b")])
    with pytest.raises(InputError, match=error):
        read_training_examples(path, data__chat_template=str(template_path))


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"role": "asistant"}, "did you mean assistant"),
        ({"content": None}, "no content"),
        ({"content": [{"type": "image"}]}, "not text"),
    ],
)
def test_invalid_message_is_rejected(tmp_path, fields, error):
    user, assistant = make_messages("a", "b")
    path = write_conversations(tmp_path / "chats.jsonl", [[user, assistant | fields]])
    with pytest.raises(InputError, match=error):
        read_training_examples(path)


@pytest.fixture
def chat_run(tmp_path_factory):
    return train_chat_model(tmp_path_factory)


def test_sharded_model_responds_to_messages_and_ends_its_turn(chat_run):
    assert chat_run.predict(make_messages("tick"), temperature=0) == "tock"


def test_response_ends_before_a_stop_string(chat_run):
    assert chat_run.predict("yin", temperature=0, stop=["x", "ng"]) == "ya"


def test_several_samples_are_returned_as_a_list(chat_run):
    assert chat_run.predict("é", top_p=0.1, samples=2) == ["è!", "è!"]


def test_stream_receives_only_complete_characters(chat_run):
    pieces = []
    assert chat_run.predict("é", temperature=0, stream=pieces.append) == "è!"
    assert pieces == ["", "è", "!"]
