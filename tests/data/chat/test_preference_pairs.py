"""Both sides of a DPO row follow the prompt exactly once."""

import pytest
from support.chat import DPO_SETTINGS, get_targets, make_assistant, make_system, make_user

from crossbeam import InputError

FULL_CONVERSATIONS = {
    "chosen": [make_user("a"), make_assistant("b")],
    "rejected": [make_user("a"), make_assistant("c")],
}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [make_system("Trains."), make_user("York.")]},
        {"prompt": "York.", "system": "Trains."},
        {"conversations": [make_system("Trains."), make_user("York.")]},
    ],
    ids=["messages", "text", "sharegpt"],
)
def test_prompt_precedes_multi_turn_responses(encode_rows, row):
    chosen = [make_assistant("When?"), make_user("Monday."), make_assistant("Booked.")]
    turns = encode_rows(
        [row | {"chosen": chosen, "rejected": [make_assistant("No.")]}], **DPO_SETTINGS
    )
    prompt = "<|start|>system\nTrains.<|end|>\n<|start|>user\nYork.<|end|>\n<|start|>assistant\n"
    assert all(context.startswith(prompt) for context, _ in turns)
    assert get_targets(turns) == ["No.<|end|>\n", "When?<|end|>\n", "Booked.<|end|>\n"]


@pytest.mark.parametrize("prompt", ["a", [make_user("a")]], ids=["text", "messages"])
def test_prompt_that_both_sides_include_is_not_repeated(encode_rows, prompt):
    expected = encode_rows([FULL_CONVERSATIONS], **DPO_SETTINGS)
    assert encode_rows([FULL_CONVERSATIONS | {"prompt": prompt}], **DPO_SETTINGS) == expected


def test_prompt_that_conflicts_with_full_conversations_is_rejected(encode_rows):
    with pytest.raises(InputError, match="a prompt that is in none of their messages"):
        encode_rows([FULL_CONVERSATIONS | {"prompt": "z"}], **DPO_SETTINGS)
