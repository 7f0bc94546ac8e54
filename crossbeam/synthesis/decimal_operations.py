"""Decimal arithmetic on the first number in a string. Commas separate thousands.

A function raises ValueError if a string holds no number, or the result is undefined.
"""

import decimal
import functools
import re
from collections.abc import Callable
from decimal import Decimal

NUMBER_PATTERN = r"(?:(?<!\w)[-\u2212][$€£¥]?)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)"
MAX_NUMBER_LENGTH = 20  # In characters. A longer digit string is an identifier, not a quantity.


def parse_number(text: str) -> Decimal:
    match = re.search(NUMBER_PATTERN, text)
    if not match or len(match[0]) > MAX_NUMBER_LENGTH:
        raise ValueError
    return Decimal(re.sub("[,$€£¥]", "", match[0]).replace("\u2212", "-"))


def format_plain(number: Decimal) -> str:
    """Returns `number` with no exponent, no trailing zeros and no negative zero."""
    return f"{number.normalize() + 0:f}"


def make_text_operation(
    function: Callable[[Decimal, Decimal], Decimal],
) -> Callable[[str, str], str]:
    """Returns a version of `function` that takes and returns strings."""
    return lambda first, second: format_plain(function(parse_number(first), parse_number(second)))


def compute_quotient(dividend: Decimal, divisor: Decimal) -> Decimal:
    """Returns the quotient to 15 significant digits, as a spreadsheet displays it."""
    if not divisor:
        raise ValueError
    return decimal.Context(prec=15).divide(dividend, divisor)


def compute_remainder(dividend: Decimal, divisor: Decimal) -> Decimal:
    """Returns the remainder with the sign of `divisor`, as a spreadsheet's MOD does."""
    return dividend - round_to_multiple(decimal.ROUND_FLOOR, dividend, divisor)


def round_to_multiple(rounding: str, number: Decimal, unit: Decimal) -> Decimal:
    """Rounds `number` to a multiple of `unit`, in one of `decimal`'s `rounding` modes."""
    if not unit:
        raise ValueError
    return (number / unit).to_integral_value(rounding) * unit


round_half_up = make_text_operation(functools.partial(round_to_multiple, decimal.ROUND_HALF_UP))
round_down = make_text_operation(functools.partial(round_to_multiple, decimal.ROUND_FLOOR))
round_up = make_text_operation(functools.partial(round_to_multiple, decimal.ROUND_CEILING))


def is_at_least(first: str, second: str) -> bool:
    return parse_number(first) >= parse_number(second)


def get_ordinal_suffix(number: int) -> str:
    if 11 <= number % 100 <= 13:
        return "th"
    return {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")


def format_ordinal(text: str) -> str:
    """Returns the non-negative integer in `text` as an English ordinal.

    >>> format_ordinal("floor 22"), format_ordinal("111")
    ('22nd', '111th')
    """
    number = parse_number(text)
    if number < 0 or number != int(number):
        raise ValueError
    return f"{int(number)}{get_ordinal_suffix(int(number))}"


def choose_threshold(low: Decimal, high: Decimal) -> str:
    """Returns the roundest number that is above `low` and at most `high`.

    >>> choose_threshold(Decimal(49), Decimal(55)), choose_threshold(Decimal(-3), Decimal(40))
    ('50', '0')
    """
    power = Decimal(10) ** (max(abs(low), abs(high)).adjusted() + 2)
    while True:
        for unit in power, power / 2:
            threshold = round_to_multiple(decimal.ROUND_FLOOR, high, unit)
            if threshold > low:
                return format_plain(threshold)
        power /= 10


def format_number(text: str, number_format: str) -> str:
    """Applies a spreadsheet number format, in which 0 is a digit and # an optional digit.

    >>> format_number("$1234.565", "#,##0.00"), format_number("7", "000")
    ('1,234.57', '007')
    >>> format_number("2.50", "0.##")
    '2.5'
    """
    integer_format, _, fraction_format = number_format.partition(".")
    decimals = len(fraction_format)
    number = round_to_multiple(decimal.ROUND_HALF_UP, parse_number(text), Decimal(10) ** -decimals)
    grouping = "," if "," in number_format else ""
    integer_digits, _, fraction_digits = f"{abs(number):{grouping}.{decimals}f}".partition(".")
    result = integer_digits.zfill(integer_format.count("0"))
    fraction_digits = fraction_digits.rstrip("0").ljust(fraction_format.count("0"), "0")
    if fraction_digits:
        result += f".{fraction_digits}"
    return f"-{result}" if number < 0 else result
