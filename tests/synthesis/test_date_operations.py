import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossbeam.synthesis.date_operations import format_date

DATETIMES = st.datetimes(datetime.datetime(1950, 1, 1), datetime.datetime(2049, 12, 31))
ORDER_BY_INPUT_FORMAT = {
    "%Y-%m-%dT%H:%M": "dmy",
    "%d/%m/%y %I:%M %p": "dmy",
    "%a, %b %-d %Y, %H:%M": "mdy",
}


@given(DATETIMES, st.sampled_from(list(ORDER_BY_INPUT_FORMAT)))
def test_format_date_matches_strftime(timestamp, input_format):
    output_format = "%Y %y %m %-m %B %b %d %-d %A %a %H %-H %I %-I %M %p %V %j %%"
    order = ORDER_BY_INPUT_FORMAT[input_format]
    actual = format_date(timestamp.strftime(input_format), order, output_format)
    assert actual == timestamp.strftime(output_format)


@pytest.mark.parametrize(
    ("text", "date_format"),
    [("March 2021", "%d"), ("17:05", "%Y"), ("4 March", "%A"), ("2021-03-04", "%H")],
)
def test_format_date_fails_on_a_missing_field(text, date_format):
    with pytest.raises(ValueError):
        format_date(text, "mdy", date_format)
