"""Loss flags on a message mask its turn, or are rejected if they are ambiguous."""

import pytest
from support.chat import make_assistant, make_user

from crossbeam import InputError


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("loss", "train", "training", "trainable")),
        *({name: 0} for name in ("weight", "loss_mask", "loss_weight", "step_loss_mask")),
        *({name: True} for name in ("mask", "masked")),
        {"loss": "false"},
    ],
    ids=str,
)
def test_masked_turn_is_context_but_not_target(encode_rows, flag):
    messages = [
        make_user("7*8?"),
        make_assistant("54", **flag),
        make_user("Again."),
        make_assistant("56"),
    ]
    ((context, target),) = encode_rows([{"messages": messages}])
    assert target == "56<|end|>\n"
    assert "54<|end|>" in context


@pytest.mark.parametrize(
    ("message", "user_flags", "assistant_flags"),
    [
        ("weight=0.5", {}, {"weight": 0.5}),
        ("mask=0", {}, {"mask": 0}),
        ("train=True on a user", {"train": True}, {}),
        ("disagree", {}, {"loss": True, "weight": 0}),
    ],
)
def test_invalid_loss_flag_is_rejected(encode_rows, message, user_flags, assistant_flags):
    messages = [make_user("a", **user_flags), make_assistant("b", **assistant_flags)]
    with pytest.raises(InputError, match=message):
        encode_rows([{"messages": messages}])
