"""The selection of a config's workload class."""

import pytest

import crossbeam
from crossbeam.config import override
from crossbeam.data.chat.conversations import CHAT_COLUMNS_ASSET
from crossbeam.workloads.registry import select_workload_class


@pytest.mark.parametrize(
    ("settings", "assets", "expected"),
    [
        ({}, {}, "LanguageModelWorkload"),
        ({"data.label": "response"}, {}, "SftWorkload"),
        ({"data.text": "prompt,response"}, {}, "SftWorkload"),
        ({}, {CHAT_COLUMNS_ASSET: b'["messages"]'}, "ChatSftWorkload"),
    ],
)
def test_lm_selects_the_class_for_its_data(settings, assets, expected):
    config = override(crossbeam.Config("lm"), settings)
    assert select_workload_class(config, assets).__name__ == expected


def test_unknown_name_is_not_imported():
    with pytest.raises(crossbeam.InputError, match="there is no workload 'os:getcwd'"):
        select_workload_class(crossbeam.Config("os:getcwd"), {})
