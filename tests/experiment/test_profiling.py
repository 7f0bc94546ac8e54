"""`--profile`."""

import pytest

from crossbeam import InputError
from crossbeam.experiment.profiling import parse_step_range


@pytest.mark.parametrize("text", ["10:15", "10-15", "10,15"])
def test_step_range_includes_both_ends(text):
    assert parse_step_range(text) == range(10, 16)


@pytest.mark.parametrize("text", ["10", "15:10", "first:last"])
def test_invalid_step_range_is_rejected(text):
    with pytest.raises(InputError, match=f"--profile takes a range.*{text}"):
        parse_step_range(text)
