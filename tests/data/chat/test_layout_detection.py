"""The rows of one file may have different layouts."""

import pytest
from support.chat import make_assistant, make_user

from crossbeam import InputError

ROWS = [
    {"messages": [make_user("a"), make_assistant("1")], "id": 1},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "2"}]},
    {"instruction": "a", "output": "3", "id": 3},
    {"prompt": [make_user("a")], "completion": [make_assistant("4")]},
    {"messages": [make_user([{"type": "text", "text": "a"}]), make_assistant("5")]},
]


def test_every_layout_gives_same_prompt(encode_rows):
    prompt = "<|start|>user\na<|end|>\n<|start|>assistant\n"
    assert encode_rows(ROWS) == [(prompt, f"{number}<|end|>\n") for number in range(1, 6)]


def test_unread_column_is_logged_once(encode_rows, caplog):
    with caplog.at_level("INFO", "crossbeam"):
        encode_rows(ROWS)
    assert caplog.text.count("are not read: id.") == 1


def test_row_without_conversation_is_rejected(encode_rows):
    with pytest.raises(InputError, match="line 2 holds no conversation"):
        encode_rows([ROWS[0], {"text": "a"}])
