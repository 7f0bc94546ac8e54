"""A template's CPU time, memory, output and recursion depth are limited."""

import pytest
from support.chat import CHATML_TEMPLATE, get_targets, make_assistant, make_user

from crossbeam import InputError


@pytest.mark.parametrize(
    ("unbounded_code", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "CPU"),
        ("{{ 'a' * (10**10 + messages | length) }}", "memory"),
        ("{{ 'a' | center(10**7 + messages | length) }}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
    ids=["loops", "memory", "output", "recursion"],
)
def test_template_that_exceeds_limit_is_rejected(encode_rows, unbounded_code, cause):
    rows = [{"messages": [make_user("a"), make_assistant("b")]}]
    with pytest.raises(InputError, match=cause):
        encode_rows(rows, unbounded_code + CHATML_TEMPLATE)
    # The worker process is restarted if necessary.
    assert get_targets(encode_rows(rows)) == ["b<|end|>\n"]
