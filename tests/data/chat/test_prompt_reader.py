"""Equivalent ways to write a prompt give the same conversation."""

import numpy as np
import pandas as pd
from support.post_training import make_messages

from crossbeam.data.chat.conversations import parse_conversation
from crossbeam.data.chat.message_parsing import parse_messages
from crossbeam.data.chat.prompt_reader import read_prompt_rows


def test_dataframe_instruction_with_nan_input_is_one_user_message():
    frame = pd.DataFrame({"instruction": ["a"], "input": [np.nan]})
    (row,) = read_prompt_rows(frame, ["instruction"])
    assert parse_conversation(row.cells, [row.column], row.location).messages == make_messages("a")


def test_instruction_column_may_hold_messages():
    (row,) = read_prompt_rows([make_messages("a")], ["instruction"])
    assert parse_conversation(row.cells, [row.column], row.location).messages == make_messages("a")


def test_tool_call_arguments_may_be_a_json_string():
    call = {"function": {"name": "add", "arguments": '{"a": 2}'}}
    (message,) = parse_messages([{"role": "assistant", "tool_calls": [call]}], "row 0").messages
    assert message["tool_calls"][0]["function"]["arguments"] == {"a": 2}
