"""Settings that would overflow the step counter are rejected."""

import pytest
from support.toy_workloads import make_toy_config

import crossbeam


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", 1e30),
        ("epochs", 1e9),
        ("optimizer.warmup", 10**30),
        ("optimizer.milestones", (10**30,)),
    ],
)
def test_error_for_huge_value_names_the_setting(tmp_path, name, value):
    with pytest.raises(crossbeam.InputError, match=name):
        crossbeam.train(make_toy_config(**{name: value}), tmp_path)
