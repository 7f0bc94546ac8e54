"""Parses dates and times in any common spelling, and formats them in English.

A function raises ValueError if a string holds no date, or lacks a field that is needed.
"""

import datetime
import functools
import re
from collections.abc import Callable

from dateutil import parser

from crossbeam.synthesis.decimal_operations import get_ordinal_suffix

MONTHS = [names[-1] for names in parser.parserinfo.MONTHS]
WEEKDAYS = [names[-1] for names in parser.parserinfo.WEEKDAYS]
FIELD_NAMES = ("year", "month", "day", "hour", "minute", "second")
# A string is parsed with both defaults, and a field that differs between the two results is absent
# from it. Both years are leap years, so that 29 February parses.
DEFAULTS = (datetime.datetime(2000, 1, 1, 0, 0, 0), datetime.datetime(2004, 3, 2, 1, 1, 1))

type DateFields = dict[str, int]  # By name. Only the fields that the string states are present.


def _to_date(fields: DateFields) -> datetime.date:
    return datetime.date(fields["year"], fields["month"], fields["day"])


# strftime's codes, independent of the locale. %o is the day's ordinal suffix, and %q the quarter.
FORMAT_CODES: dict[str, Callable[[DateFields], int | str]] = {
    "Y": lambda fields: fields["year"],
    "m": lambda fields: fields["month"],
    "d": lambda fields: fields["day"],
    "B": lambda fields: MONTHS[fields["month"] - 1],
    "b": lambda fields: MONTHS[fields["month"] - 1][:3],
    "y": lambda fields: fields["year"] % 100,
    "H": lambda fields: fields["hour"],
    "I": lambda fields: (fields["hour"] + 11) % 12 + 1,
    "M": lambda fields: fields["minute"],
    "S": lambda fields: fields.get("second", 0),
    "p": lambda fields: "AM" if fields["hour"] < 12 else "PM",
    "A": lambda fields: WEEKDAYS[_to_date(fields).weekday()],
    "a": lambda fields: WEEKDAYS[_to_date(fields).weekday()][:3],
    "o": lambda fields: get_ordinal_suffix(fields["day"]),
    "q": lambda fields: (fields["month"] + 2) // 3,
    "V": lambda fields: _to_date(fields).isocalendar().week,
    "j": lambda fields: _to_date(fields).timetuple().tm_yday,
}
PADDED_WIDTHS = dict.fromkeys("mdyHIMSV", 2) | {"j": 3}


class _FixedCenturyParserInfo(parser.parserinfo):
    """Maps two-digit years to 1950-2049. dateutil's window depends on today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year > 99 or century_specified:
            return year
        return year + (2000 if year < 50 else 1900)


@functools.lru_cache(4096)
def parse_date(text: str, order: str) -> DateFields:
    """Returns the fields that `text` states.

    Args:
        text: A string that holds a date, a time or both.
        order: How numeric fields are ordered: "mdy", "dmy" or "ymd". For a bare number, "m" reads
            a month and "hm" a time such as 1745.
    """
    if order == "m" and 1 <= int(text) <= len(MONTHS):
        return {"month": int(text)}
    if order == "hm" and text.isdecimal():
        text = f"{int(text) // 100}:{int(text) % 100:02}"
    elif order in ("m", "hm") or (text.strip().isdecimal() and len(text.strip()) < 4):
        raise ValueError
    # After a four-digit year, every locale puts the month before the day.
    year_first = order == "ymd" or bool(re.match(r"\D*[12]\d{3}(\D|\d{4})", text))
    day_first = order == "dmy" and not year_first
    # dateutil swaps a month above 12 with the day, so no example could rule out a wrong `order`.
    numbers = re.search(r"(?<![\d/.:-])(\d\d?)(?:[/.-]| (?=\d\d? \d))(\d\d?)(?![\d:])", text)
    if numbers and not year_first and int(numbers[2 if day_first else 1]) > len(MONTHS):
        raise ValueError
    date_parser = parser.parser(_FixedCenturyParserInfo(day_first, year_first))
    try:
        first, second = (
            date_parser.parse(text, default, ignoretz=True, fuzzy=True) for default in DEFAULTS
        )
    except (ArithmeticError, TypeError) as error:
        raise ValueError from error
    fields = {
        name: getattr(first, name)
        for name in FIELD_NAMES
        if getattr(first, name) == getattr(second, name)
    }
    if "hour" in fields:
        fields.setdefault("minute", 0)
    return fields


def format_date(text: str, order: str, date_format: str) -> str:
    """Parses `text` as `parse_date` does, and formats it with `FORMAT_CODES`. `%-d` is unpadded.

    >>> format_date("due 3/4/21, 5:07 pm", "dmy", "%a %-d%o %B %Y, %H:%M")
    'Sat 3rd April 2021, 17:07'
    """
    fields = parse_date(text, order)

    def format_code(match: re.Match[str]) -> str:
        no_padding, code = match.groups()
        if code == "%":
            return "%"
        width = 0 if no_padding else PADDED_WIDTHS.get(code, 0)
        return str(FORMAT_CODES[code](fields)).zfill(width)

    try:
        return re.sub("%(-?)(.)", format_code, date_format)
    except KeyError as error:
        raise ValueError from error


def count_days(start: str, end: str, order: str) -> str:
    """Returns the number of days from the date in `start` to the date in `end`.

    >>> count_days("30/12/2020", "2 Jan 2021", "dmy")
    '3'
    """
    try:
        return str((_to_date(parse_date(end, order)) - _to_date(parse_date(start, order))).days)
    except KeyError as error:
        raise ValueError from error


def round_time_down(text: str, period_minutes: int, period_offset: int) -> str:
    """Returns the start of the period that is `period_offset` after the one that holds the time.

    >>> round_time_down("11:52 pm", 15, 0), round_time_down("11:52 pm", 15, 1)
    ('23:45', '00:00')
    """
    hour, minute = map(int, format_date(text, "mdy", "%H %M").split())
    start = ((60 * hour + minute) // period_minutes + period_offset) * period_minutes
    return f"{start // 60 % 24:02}:{start % 60:02}"
