"""A field that the template omits is rejected by name."""

import pytest
from support.chat import (
    CHATML_TEMPLATE,
    TOOLS,
    make_assistant,
    make_message,
    make_tool_call,
    make_user,
)

from crossbeam import InputError


@pytest.mark.parametrize(
    ("field", "row"),
    [
        ("tool_calls of message 2", {"messages": [make_user("a"), make_tool_call(port="Hull")]}),
        (
            "tool_calls",
            {"messages": [make_user("a"), make_tool_call() | {"loss": 0}, make_assistant("b")]},
        ),
        (
            "reasoning_content",
            {"messages": [make_user("a"), make_assistant("b", reasoning_content="c")]},
        ),
        ("name of message 1", {"messages": [make_user("a", name="Ann"), make_assistant("b")]}),
        ("tools", {"tools": TOOLS}),
        ("documents", {"documents": [{"title": "a", "text": "b"}]}),
    ],
)
def test_field_that_template_omits_is_rejected(encode_rows, field, row):
    with pytest.raises(InputError, match=field):
        encode_rows([{"messages": [make_user("a"), make_assistant("b")]} | row])


def test_omitted_message_is_rejected_even_if_its_text_occurs_elsewhere(encode_rows):
    template = CHATML_TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    messages = [
        make_user("Is it 4?"),
        make_assistant("Wait."),
        make_message("tool", "4"),
        make_assistant("4"),
    ]
    with pytest.raises(InputError, match="tool content of message 3"):
        encode_rows([{"messages": messages}], template)
