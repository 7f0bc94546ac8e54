"""The streaming parser of JSON lists."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossbeam import InputError
from crossbeam.data.tabular import json_reader, table_reader

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=90),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_list_round_trips_at_any_block_size(values, block_characters, indent):
    expected = [{"value": value} for value in values]
    text = io.StringIO(json.dumps(expected, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "BLOCK_CHARACTERS", block_characters)
        actual = [row for _, row in json_reader.read_objects(text, "rows", allows_list=True)]
    assert actual == expected


@pytest.mark.parametrize(
    "content", ['[{"a": 1},]', '[{"a": 1} {"a": 2}]', '[{"a": 1}', '[{"a": 1}] x', '[{"a": ', "["]
)
def test_malformed_list_is_rejected(tmp_path, content):
    (tmp_path / "rows.json").write_text(content)
    with pytest.raises(InputError, match="is not JSON"):
        list(table_reader.read_rows(tmp_path / "rows.json", ["a"]))
