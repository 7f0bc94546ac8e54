"""The other columns of a row add context to its conversation, or are rejected."""

import json

import pytest
from support.chat import (
    TOOL_USE_TEMPLATE,
    TOOLS,
    get_targets,
    make_assistant,
    make_system,
    make_tool_call,
    make_user,
)

from crossbeam import InputError

ROW_WITH_LOSS_MASK = {
    "messages": [make_user("a"), make_assistant("b"), make_user("c"), make_assistant("d")],
    "loss_mask": [0, 1, 0, 0],
}


def test_loss_mask_column_applies_to_messages(encode_rows):
    assert get_targets(encode_rows([ROW_WITH_LOSS_MASK])) == ["b<|end|>\n"]


def test_ignored_loss_mask_column_masks_nothing(encode_rows):
    assert len(encode_rows([ROW_WITH_LOSS_MASK], data__ignored_columns="loss_mask")) == 2


def test_media_column_is_rejected(encode_rows):
    with pytest.raises(InputError, match="images"):
        encode_rows([{"messages": [make_user("a"), make_assistant("b")], "images": ["a.png"]}])


def test_system_column_that_differs_from_system_message_is_rejected(encode_rows):
    messages = [make_system("b"), make_user("c"), make_assistant("d")]
    with pytest.raises(InputError, match="column 'system'"):
        encode_rows([{"system": "a", "messages": messages}])


@pytest.mark.parametrize("settings", [{}, {"data__text": "prompt", "data__label": "completion"}])
def test_turns_in_prompt_column_are_context_for_completion(encode_rows, settings):
    row = {
        "prompt": [make_user("a"), make_assistant("b"), make_user("c")],
        "completion": [make_assistant("d")],
    }
    ((context, target),) = encode_rows([row | {"system": "Be brief."}], **settings)
    assert context.startswith("<|start|>system\nBe brief.<|end|>\n<|start|>user\na")
    assert target == "d<|end|>\n"


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_null_padding_of_columnar_formats_is_not_rendered(encode_rows, suffix):
    def make_row(**arguments):
        properties = {name: {"type": "any"} for name in arguments}
        tools = [{"function": {"name": "dim", "parameters": {"properties": properties}}}]
        return {"messages": [make_user("a"), make_tool_call("dim", **arguments)], "tools": tools}

    rows = [make_row(level=3), make_row(zone="hall")]
    turns = encode_rows(rows, TOOL_USE_TEMPLATE, suffix)
    assert "null" not in str(turns)
    assert turns == encode_rows(rows, TOOL_USE_TEMPLATE)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_null_inside_json_string_is_rendered(encode_rows, suffix):
    call = make_tool_call()
    call["tool_calls"][0]["function"]["arguments"] = '{"port": null}'
    turns = encode_rows(
        [{"messages": [make_user("a"), call], "tools": json.dumps(TOOLS)}],
        TOOL_USE_TEMPLATE,
        suffix,
    )
    assert '{"port": null}' in turns[0][1]
