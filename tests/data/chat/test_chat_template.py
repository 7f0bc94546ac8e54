"""A tokenizer's named templates are selected by row, and exported."""

import pytest
from support.chat import (
    CHATML_TEMPLATE,
    TOOL_USE_TEMPLATE,
    TOOLS,
    create_workload,
    make_assistant,
    make_tool_call,
    make_user,
    read_turns,
    save_tokenizer,
    write_rows,
)

TEMPLATE_FILES = {
    "chat_template.jinja": CHATML_TEMPLATE,
    "additional_chat_templates/tool_use.jinja": TOOL_USE_TEMPLATE,
}


@pytest.fixture(scope="module", params=["tokenizer_config", "separate_files"])
def workload(request, tmp_path_factory):
    """A workload whose tokenizer has a default template and a `tool_use` template."""
    directory = tmp_path_factory.mktemp("named_templates")
    tokenizer = directory / "tokenizer"
    if request.param == "tokenizer_config":
        templates = [
            {"name": "default", "template": CHATML_TEMPLATE},
            {"name": "tool_use", "template": TOOL_USE_TEMPLATE},
        ]
        save_tokenizer(tokenizer, [CHATML_TEMPLATE], chat_template=templates)
    else:
        save_tokenizer(tokenizer, [CHATML_TEMPLATE])
        (tokenizer / "additional_chat_templates").mkdir()
        for name, source in TEMPLATE_FILES.items():
            (tokenizer / name).write_text(source)
    rows = [
        {"messages": [make_user("a"), make_assistant("b")]},
        {"messages": [make_user("Tide?"), make_tool_call(port="Hull")], "tools": TOOLS},
    ]
    return create_workload(write_rows(directory / "rows.jsonl", rows), tokenizer)


def test_only_rows_with_tools_use_tool_use_template(workload):
    plain_turn, (_, call_target) = read_turns(workload)
    assert plain_turn == ("<|start|>user\na<|end|>\n<|start|>assistant\n", "b<|end|>\n")
    assert call_target == '{"name": "get_tide", "arguments": {"port": "Hull"}}<|end|>\n'


def test_export_includes_every_template(workload):
    assert workload.text_processor.export_files({}).items() >= TEMPLATE_FILES.items()
