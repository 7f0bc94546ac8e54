"""A conversation is normalized and validated before it is rendered."""

import pytest
from support.chat import (
    DPO_SETTINGS,
    create_workload,
    get_targets,
    make_assistant,
    make_user,
    read_turns,
    write_rows,
)

from crossbeam import InputError


@pytest.mark.parametrize("ending", ["\0", "\0\n", "\0\0"])
@pytest.mark.parametrize(
    ("make_row", "settings", "expected"),
    [
        (lambda text: {"messages": [make_user("a"), make_assistant(text)]}, {}, ["b\0\n\n"]),
        (lambda text: {"text": "a", "label": text}, {"data__label": "label"}, ["b\0"]),
        (
            lambda text: {"prompt": "a", "chosen": text, "rejected": "c"},
            DPO_SETTINGS,
            ["b\0", "c\0"],
        ),
    ],
    ids=["chat", "response", "dpo"],
)
def test_response_ends_with_exactly_one_end_token(tmp_path, ending, make_row, settings, expected):
    path = write_rows(tmp_path / "rows.jsonl", [make_row(f"b{ending}")])
    assert get_targets(read_turns(create_workload(path, **settings))) == expected


def test_keyword_that_template_does_not_read_is_rejected(encode_rows):
    row = {"messages": [make_user("a"), make_assistant("b")]}
    row["chat_template_kwargs"] = {"enable_thinking": False}
    with pytest.raises(InputError, match="enable_thinking=False"):
        encode_rows([row])
