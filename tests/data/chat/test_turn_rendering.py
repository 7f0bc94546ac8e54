"""Published templates, in which an assistant turn is trained after its generation prompt."""

import json

import pytest
from support.chat import (
    BOS,
    EOS,
    TOOLS,
    get_targets,
    get_template_directory,
    make_assistant,
    make_message,
    make_system,
    make_tool_call,
    make_user,
)

from crossbeam import InputError

pytestmark = pytest.mark.slow


def read_published_template(name):
    return (get_template_directory() / f"{name}.jinja").read_text()


def test_user_turns_are_not_targets(encode_rows):
    messages = [
        make_user("Metal?"),
        make_assistant("Tin."),
        make_user("Gas?"),
        make_assistant("Neon."),
    ]
    turns = encode_rows([{"messages": messages}], read_published_template("olmo3_instruct"))
    assert get_targets(turns) == [f"Tin.{EOS}", f"Neon.{EOS}"]
    assert "Tin.<|im_end|>\n<|im_start|>user\nGas?" in turns[1][0]


def test_system_prompt_has_same_position_as_in_generation(encode_rows):
    messages = [
        make_system("Dutch."),
        make_user("One?"),
        make_assistant("Een."),
        make_user("Two?"),
        make_assistant("T"),
    ]
    assert encode_rows([{"messages": messages}], read_published_template("mistral_7b_v0_3")) == [
        (f"{BOS}[INST] Dutch.\n\nOne?[/INST]", f" Een.{EOS}"),
        (f"{BOS}[INST] One?[/INST] Een.{EOS}[INST] Dutch.\n\nTwo?[/INST]", f" T{EOS}"),
    ]


@pytest.mark.parametrize(
    "answer",
    [make_assistant("<think>\nTwice 9.\n</think>\n\n9"), make_assistant("9", thinking="Twice 9.")],
)
def test_reasoning_that_template_strips_is_target(encode_rows, answer):
    rows = [{"messages": [make_user("Half?"), answer]}]
    ((context, target),) = encode_rows(rows, read_published_template("deepseek_r1_distill"))
    assert target.startswith("Twice 9.\n</think>\n\n9<")
    assert context.endswith("><think>\n")


def test_mistral_tool_calls_are_rendered(encode_rows):
    result = make_message("tool", "4", tool_call_id="abcdefghi")
    messages = [make_user("Tide?"), make_tool_call(port="Hull"), result, make_assistant("Four.")]
    messages += [make_user("Thanks."), make_assistant("Welcome.")]
    turns = encode_rows(
        [{"messages": messages, "tools": TOOLS}], read_published_template("mistral_7b_v0_3")
    )
    call = '{"name": "get_tide", "arguments": {"port": "Hull"}, "id": "abcdefghi"}'
    expected = [f"[TOOL_CALLS] [{call}]{EOS}", f" Four.{EOS}", f" Welcome.{EOS}"]
    assert sorted(get_targets(turns)) == sorted(expected)


@pytest.mark.parametrize("name", ["qwen2_5", "mistral_7b_v0_3"])
def test_sharegpt_function_call_is_rendered_in_template_syntax(encode_rows, name):
    call = '{"name": "get_tide", "arguments": {"port": "Hull"}}'
    texts = {"human": "Tide?", "function_call": call, "observation": "4", "gpt": "Four."}
    messages = [{"from": role, "value": text} for role, text in texts.items()]
    row = {"conversations": messages, "tools": json.dumps([TOOLS[0]["function"]])}
    expected = {
        "qwen2_5": f"<tool_call>\n{call}\n</tool_call><|im_end|>\n",
        "mistral_7b_v0_3": f"[TOOL_CALLS] [{call[:-1]}, ",
    }
    first_target, *_ = get_targets(encode_rows([row], read_published_template(name)))
    assert first_target.startswith(expected[name])


def test_template_kwargs_are_passed_to_template(encode_rows):
    row = {"messages": [make_user("Hi."), make_assistant("Hello.")]}
    row["chat_template_kwargs"] = {"enable_thinking": False}
    ((context, target),) = encode_rows([row], read_published_template("smollm3"))
    assert "Reasoning Mode: /no_think" in context
    assert target == "Hello.<|im_end|>\n"


def test_reasoning_after_closed_think_prefill_is_rejected(encode_rows):
    row = {
        "messages": [make_user("Hi."), make_assistant("Hello.", reasoning_content="A greeting.")]
    }
    row["chat_template_kwargs"] = {"enable_thinking": False}
    with pytest.raises(InputError, match=r"reasoning_content .* after its generation prompt"):
        encode_rows([row], read_published_template("qwen3"))
