"""A long conversation is rendered in linear time, and every turn still has its exact prompt."""

import jinja2
import pytest
from support.chat import CHATML_TEMPLATE, get_targets, make_message

from crossbeam.data.chat.template_sandbox import SandboxedTemplate


def make_long_conversation(turn_count):
    return [
        make_message(role, f"{role} {index}")
        for index in range(turn_count)
        for role in ("user", "assistant")
    ]


def test_rendered_message_count_is_linear_in_turn_count(encode_rows, monkeypatch):
    render = SandboxedTemplate.render
    counts = []

    def count_messages(template, variables, *args, **kwargs):
        counts[-1] += len(variables["messages"])
        return render(template, variables, *args, **kwargs)

    monkeypatch.setattr(SandboxedTemplate, "render", count_messages)
    for turn_count in 20, 200:
        counts.append(0)
        turns = encode_rows([{"messages": make_long_conversation(turn_count)}], data__seq_len=8192)
        assert get_targets(turns) == [f"assistant {index}<|end|>\n" for index in range(turn_count)]
    assert counts[1] < 12 * counts[0]


@pytest.mark.parametrize(
    "source",
    [
        CHATML_TEMPLATE.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}"),
        CHATML_TEMPLATE.replace("in messages", "in messages[-19:]"),
        "{{ 'Long.' if messages | length > 24 }}" + CHATML_TEMPLATE,
    ],
    ids=["numbered", "last messages", "depends on length"],
)
def test_prompts_are_exact_if_windowed_rendering_would_differ(encode_rows, source):
    messages = make_long_conversation(15)
    template = jinja2.Environment(trim_blocks=True).from_string(source)
    expected = [
        template.render(messages=messages[:index], add_generation_prompt=True)
        for index in range(1, len(messages), 2)
    ]
    actual = [context for context, _ in encode_rows([{"messages": messages}], source)]
    assert sorted(actual) == sorted(expected)
