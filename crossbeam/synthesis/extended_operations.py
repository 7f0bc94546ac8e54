"""Operations on fields, patterns, dates and numbers. Assembly uses them; the policy does not.

An `instance` argument counts matches from 1, or from the end if it is negative.
"""

import operator
import re

from crossbeam.synthesis import date_operations, decimal_operations
from crossbeam.synthesis.decimal_operations import make_text_operation
from crossbeam.synthesis.language import Operation

MAX_CONCATENATED_PARTS = 24


def _split_at_instance(text: str, delimiter: str, instance: int) -> tuple[str, str]:
    parts = text.split(delimiter)
    if not 0 < abs(instance) < len(parts):
        raise ValueError
    return delimiter.join(parts[:instance]), delimiter.join(parts[instance:])


def _extract_match(text: str, pattern: str, instance: int) -> str:
    matches = re.findall(pattern, text)
    if not 0 < abs(instance) <= len(matches):
        raise ValueError
    return str(matches[instance - 1 if instance > 0 else instance])


def _replace_matches(text: str, pattern: str, replacement: str) -> str:
    # A function keeps `re.sub` from interpreting backslashes in `replacement`.
    return re.sub(pattern, lambda _: replacement, text)


def _drop_characters(text: str, count: int) -> str:
    """Removes `count` characters from the start of `text`, or from its end if negative."""
    return text[count:] if count > 0 else text[:count]


def _reverse_fields(text: str, delimiter: str) -> str:
    return delimiter.join(reversed(text.split(delimiter)))


def _concatenate(*parts: str) -> str:
    return "".join(parts)


OPERATIONS = [
    Operation("TextBefore", (str, str, int), lambda *args: _split_at_instance(*args)[0]),
    Operation("TextAfter", (str, str, int), lambda *args: _split_at_instance(*args)[1]),
    Operation("Drop", (str, int), _drop_characters),
    Operation("Pad", (str, int, str), str.rjust),
    Operation("Sentence", (str,), str.capitalize),
    Operation("RegexExtract", (str, str, int), _extract_match),
    Operation("RegexReplace", (str, str, str), _replace_matches),
    Operation("RegexMatch", (str, str), lambda text, pattern: bool(re.search(pattern, text))),
    Operation("Date", (str, str, str), date_operations.format_date),
    Operation("Days", (str, str, str), date_operations.count_days),
    Operation("FloorTime", (str, int, int), date_operations.round_time_down),
    Operation("Text", (str, str), decimal_operations.format_number),
    Operation("MRound", (str, str), decimal_operations.round_half_up),
    Operation("Floor", (str, str), decimal_operations.round_down),
    Operation("Ceiling", (str, str), decimal_operations.round_up),
    Operation("Sum", (str, str), make_text_operation(operator.add)),
    Operation("Difference", (str, str), make_text_operation(operator.sub)),
    Operation("Product", (str, str), make_text_operation(operator.mul)),
    Operation("Quotient", (str, str), make_text_operation(decimal_operations.compute_quotient)),
    Operation("Mod", (str, str), make_text_operation(decimal_operations.compute_remainder)),
    Operation("Ordinal", (str,), decimal_operations.format_ordinal),
    Operation("AtLeast", (str, str), decimal_operations.is_at_least),
    Operation("Contains", (str, str), lambda text, part: part.lower() in text.lower()),
    Operation("Count", (str, str), lambda text, pattern: str(len(re.findall(pattern, text)))),
    Operation("Reverse", (str, str), _reverse_fields),
    *(
        Operation("Concatenate", (str,) * count, _concatenate)
        for count in range(3, MAX_CONCATENATED_PARTS + 1)
    ),
]
