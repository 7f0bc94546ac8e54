"""Comparing the current code with a fingerprint that run format 2 stored."""

import pytest
from support.user_recipes import load_config

from crossbeam.experiment import code_fingerprint

FORMAT_2_SOURCE = """
FACTORS, NAME, tokens = (1, 2.5), 'first', ['a']
class Options:
    rank = 4
def multiply(x, factor, offset=7):
    return factor * FACTORS[0] + offset + len(NAME) + Options.rank + len(tokens) + reward(x)
reward = Reward(3)
scale = functools.partial(multiply, factor=5)
"""
# The fingerprint of FORMAT_2_SOURCE, as commit 2ce06ec stores it.
FORMAT_2_FINGERPRINT = {
    "Options": "class Options(object):\n    rank = 4",
    "Reward.__call__": "def __call__(self, x):\n    return self._scale\n# Defaults: (None, None)",
    "Reward.__init__": "def __init__(self, scale):\n    self._scale = scale\n# Defaults: (None, None)",
    "Reward.score": "def score(self, x):\n    return self._scale\n# Defaults: (None, None)",
    "Reward": "class Reward(object):\n    __call__ = __call__\n    __init__ = __init__\n    score = score",
    "multiply": "def multiply(x, factor, offset=7):\n    return factor * FACTORS[0] + offset + len(NAME) + Options.rank + len(tokens) + reward(x)\n# Defaults: ((7), None)\n# FACTORS = (1, 2.5)\n# NAME = 'first'\n# Options = Options\n# reward = Reward",
    "Custom.loss": "def loss(self, model, batch):\n    return super().loss(model, batch)['loss'] + 0 * scale(1.0)\n# Defaults: (None, None)\n# scale = (multiply, (), (('factor', 5)))",
    "RegressionWorkload": "class RegressionWorkload(Workload):\n    loss = loss\n    model = model\n    train_data = train_data",
    "Custom": "class Custom(RegressionWorkload):\n    loss = loss",
    "workload": "Custom",
}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ("2.5", "3.5", ["FACTORS in multiply"]),
        ("'first'", "'second'", ["NAME in multiply"]),
        ("rank = 4", "rank = 8", ["rank in Options"]),
        ("rank = 4", "rank = size = 4", ["Options"]),
        ("factor=5", "factor=6", ["scale in Custom.loss"]),
        ("+ offset", "- offset", ["multiply"]),
    ],
)
def test_format_2_fingerprint_detects_edits_to_sources_and_literals(tmp_path, old, new, expected):
    config = load_config(tmp_path, FORMAT_2_SOURCE.replace(old, new))
    current = code_fingerprint.compute_fingerprint(config)
    assert code_fingerprint.find_changes(FORMAT_2_FINGERPRINT, current) == expected


@pytest.mark.parametrize(
    ("definition", "stored_text"),
    [
        ("collections.namedtuple('Options', 'a b')(1, 2)", "(1, 2)"),
        ("collections.OrderedDict(a=1)", "(('a', 1))"),
        ("dataclasses.make_dataclass('Options', 'ab')(1, 2)", "(Options, (('a', 1), ('b', 2)))"),
    ],
)
def test_instance_that_format_2_stored_as_a_tuple_is_not_a_change(
    tmp_path, definition, stored_text
):
    config = load_config(tmp_path, f"OPTIONS = {definition}\ndef scale(x): return OPTIONS")
    source = "def scale(x):\n    return OPTIONS\n# Defaults: (None, None)"
    stored = {"scale": f"{source}\n# OPTIONS = {stored_text}"}
    assert not code_fingerprint.find_changes(stored, code_fingerprint.compute_fingerprint(config))
