"""The string operations that the policy searches over, with a spreadsheet's semantics.

Positions count from 1. A function raises ValueError where a spreadsheet gives #VALUE!.
"""

import operator

from crossbeam.synthesis.language import Operation


def find_position(needle: str, text: str, start: int = 1) -> int:
    if not 1 <= start <= (len(text) or 1):
        raise ValueError
    return text.index(needle, start - 1) + 1


def get_substring(text: str, start: int, count: int) -> str:
    if start < 1 or count < 0:
        raise ValueError
    return text[start - 1 : start - 1 + count]


def get_prefix(text: str, count: int) -> str:
    return get_substring(text, 1, count)


def get_suffix(text: str, count: int) -> str:
    return get_substring(text, max(1, len(text) - count + 1), count)


def replace_range(text: str, start: int, count: int, new: str) -> str:
    if start < 1 or count < 0:
        raise ValueError
    return text[: start - 1] + new + text[start - 1 + count :]


def substitute_text(text: str, old: str, new: str, instance: int | None = None) -> str:
    """Replaces every occurrence of `old`, or only occurrence number `instance`."""
    if instance is not None and instance < 1:
        raise ValueError
    if not old:
        return text
    if instance is None:
        return text.replace(old, new)
    *before, after = text.split(old, instance)
    if len(before) < instance:
        return text
    return old.join(before) + new + after


def trim_spaces(text: str) -> str:
    """Removes leading and trailing spaces, and collapses each inner run of spaces to one."""
    return " ".join(filter(None, text.split(" ")))


def repeat_text(text: str, count: int) -> str:
    if count < 0:
        raise ValueError
    return text * count


# The order fixes the policy's slot indices, so it is part of the checkpoint format.
OPERATIONS = [
    Operation("Add", (int, int), operator.add),
    Operation("Minus", (int, int), operator.sub),
    Operation("Concatenate", (str, str), operator.add),
    Operation("Find", (str, str), find_position),
    Operation("Find", (str, str, int), find_position),
    Operation("Left", (str, int), get_prefix),
    Operation("Right", (str, int), get_suffix),
    Operation("Mid", (str, int, int), get_substring),
    Operation("Len", (str,), len),
    Operation("Replace", (str, int, int, str), replace_range),
    Operation("Substitute", (str, str, str), substitute_text),
    Operation("Substitute", (str, str, str, int), substitute_text),
    Operation("Trim", (str,), trim_spaces),
    Operation("Lower", (str,), str.lower),
    Operation("Upper", (str,), str.upper),
    Operation("Proper", (str,), str.title),
    Operation("Rept", (str, int), repeat_text),
    Operation("To_Text", (int,), str),
    Operation(
        "If", (bool, str, str), lambda test, if_true, if_false: if_true if test else if_false
    ),
    Operation("Exact", (str, str), operator.eq),
    Operation("Gt", (int, int), operator.gt),
    Operation("Gte", (int, int), operator.ge),
]
