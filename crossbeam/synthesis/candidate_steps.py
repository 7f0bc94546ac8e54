"""Proposes the text operations to try on a column, from the patterns in its cells."""

import collections
import difflib
import re
from collections.abc import Iterator, Sequence

from crossbeam.synthesis.decimal_operations import NUMBER_PATTERN
from crossbeam.synthesis.language import Value
from crossbeam.synthesis.partial_expressions import LETTER_PATTERN, find_delimiters

# A cost, an operation's name, and its arguments after the first.
type Step = tuple[int, str, *tuple[Value | str | int, ...]]

# Patterns of which any one match may be extracted, with their costs.
TOKEN_COSTS = {
    r"\S+": 11,
    r"\d+": 11,
    r"\w+": 13,
    f"{LETTER_PATTERN}+": 13,
    NUMBER_PATTERN: 14,
    r"\b\w": 15,
    r"[A-Z]{2,}": 15,
    r"[A-Z][a-z]+": 16,
    "[A-Z]": 16,
    r"\d": 20,
    "[a-z]+": 20,
    r"\b\d{4}\b": 16,
    r"\b\d{5}\b": 16,
    r"\d{3}": 19,
    r"\d{4}": 19,
    r"\d{2}": 20,
    r"[\w.+-]+@[\w.-]*\w": 14,  # An email address.
    r"\d[\d/:.-]*\d": 16,  # A date or a time.
    r"[^,\s](?:[^,]*[^,\s])?": 15,  # A comma-separated field, without its outer spaces.
    r"[A-Z]\S*(?: [A-Z]\S*)*": 19,  # A run of capitalized words.
}
# Patterns of which only the first match is extracted.
SPAN_PATTERNS = [
    r"^\D+",
    r"\D+$",
    r"\d.*",
    r".*\d",
    f"{LETTER_PATTERN}.*",
    f".*{LETTER_PATTERN}",
    "[A-Z].*",
]
# Patterns of which every match is replaced or deleted.
REPLACEMENT_PATTERNS = [
    r"\D",
    r"\d",
    r"\W+",
    r"\s+",
    r"[^\w ]",
    r"[^\d.-]",
    r"[\W\d_]+",
    "[^A-Z]",
    "^0+",
    r"\B\w+",  # All but each word's initial.
    r"\B\w+ ?",
    r"(?<=[a-z])(?=[A-Z])",  # The boundaries in camel case.
    r" ?\(.*?\)",
    "<.*?>",
    r"^\W+|\W+$",
    r"\d(?=(?:\D*\d){4})",  # All but the last four digits.
]


def iter_extraction_steps(texts: Sequence[str]) -> Iterator[Step]:
    """Yields the steps that extract a field or a pattern's match from `texts`."""
    delimiters = find_delimiters(texts)
    labels = _find_common_labels(texts)
    for delimiter in delimiters + labels:
        max_count = max(text.count(delimiter) for text in texts)
        cost = 12 if delimiter in labels else 10
        for instance, instance_cost in _iter_instances(max_count):
            yield cost + instance_cost, "TextBefore", delimiter, instance
        # The text after these is typically a surname, a file extension or a file name.
        prefers_last = delimiter in " ./\\"
        for instance, instance_cost in _iter_instances(max_count, prefers_last):
            yield cost + instance_cost, "TextAfter", delimiter, instance
    field_costs = {
        f"[^{re.escape(delimiter)}]+": 14
        for delimiter in delimiters
        if len(delimiter) == 1 and delimiter != " "
    }
    for pattern, cost in (TOKEN_COSTS | field_costs).items():
        max_count = max(len(re.findall(pattern, text)) for text in texts)
        for instance, instance_cost in _iter_instances(max_count):
            yield cost + instance_cost, "RegexExtract", pattern, instance
    for pattern in SPAN_PATTERNS:
        yield 17, "RegexExtract", pattern, 1


def iter_replacement_steps(texts: Sequence[str], replacements: Sequence[str]) -> Iterator[Step]:
    """Yields the steps that replace a delimiter or a pattern with each of `replacements`."""
    for delimiter in find_delimiters(texts):
        if len(delimiter) == 1:
            for replacement in replacements:
                yield 12, "Substitute", delimiter, replacement
    for pattern in REPLACEMENT_PATTERNS:
        if any(re.search(pattern, text) for text in texts):
            for replacement in replacements:
                yield 17, "RegexReplace", pattern, replacement


def iter_slice_steps(max_length: int) -> Iterator[Step]:
    """Yields the steps that keep or drop up to `max_length` characters at either end."""
    for count in range(1, max_length + 1):
        length_cost = count // 4
        left_cost = 9 if count == 1 else 16 + length_cost  # An initial is common.
        yield left_cost, "Left", count
        yield 17 + length_cost, "Right", count
        yield 18 + length_cost, "Drop", count
        yield 18 + length_cost, "Drop", -count


def find_word_edits(texts: Sequence[str], outputs: Sequence[str]) -> list[tuple[str, str]]:
    """Returns up to eight (old, new) edits that several examples make and none contradicts."""
    edit_counts = collections.Counter[tuple[str, str]]()
    for text, output in zip(texts, outputs, strict=True):
        old_tokens = re.findall(r"\w+|\W", text)
        new_tokens = re.findall(r"\w+|\W", output)
        opcodes = difflib.SequenceMatcher(None, old_tokens, new_tokens, False).get_opcodes()
        replacements = [
            ("".join(old_tokens[old_start:old_end]), "".join(new_tokens[new_start:new_end]))
            for _, old_start, old_end, new_start, new_end in opcodes
            if old_start < old_end
        ]
        deletions = [(word, "") for word in re.findall(r"\w+\W", text)]
        edit_counts.update([*dict.fromkeys(replacements), *dict.fromkeys(deletions)])
    edits = []
    for (old, new), count in edit_counts.items():
        is_consistent = all(old in new or old not in output for output in outputs)
        if count > 1 and re.search(r"\w", old) and is_consistent:
            edits.append((old, new))
    return edits[:8]


def find_common_words(texts: Sequence[str]) -> list[str]:
    """Returns the words, with or without their delimiters, that each of several `texts` has."""
    words = re.findall(r"\W\w+\W|\w+", texts[0]) + re.findall(r"\w+", texts[0])
    return _filter_common(list(dict.fromkeys(words)), texts)


def _find_common_labels(texts: Sequence[str]) -> list[str]:
    """Returns labels such as "size: ", which are a word and the punctuation that follows it."""
    return _filter_common(re.findall(rf"(?=( ?\b{LETTER_PATTERN}+[\W_]*))", texts[0]), texts)


def _filter_common(substrings: Sequence[str], texts: Sequence[str]) -> list[str]:
    if len(texts) < 2:
        return []
    return [substring for substring in substrings if all(substring in text for text in texts)]


def _iter_instances(max_count: int, prefers_last: bool = False) -> Iterator[tuple[int, int]]:
    """Yields the match numbers to try among `max_count` matches, each with its cost."""
    forward_cost, backward_cost = (1, 0) if prefers_last else (0, 1)
    for number in range(1, min(max_count, 6) + 1):
        yield number, 2 * (number - 1) + forward_cost
        if number < 4:
            yield -number, 3 * (number - 1) + backward_cost
