"""A probabilistic grammar of realistic spreadsheet formulas, as solutions of training tasks.

The sequence of calls on `rng` defines the training data, so changing it changes every run.
"""

import random
import re
from collections.abc import Callable, Sequence

from crossbeam.synthesis.language import Language, Value
from crossbeam.synthesis.random_columns import choose_weighted, sample_word

# An entry is repeated to make it more likely.
PUNCTUATION = [*" " * 6, *"--//..,_:@()$%#'", ", ", ". "]
COUNTS = [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 8, 9, 10]

type Argument = Value | str | int  # An expression, or a literal.


class FormulaSampler:
    """Samples formulas on fixed inputs, with a method for each nonterminal of the grammar.

    A private method raises ValueError if its expression fails or leaves an argument unchanged.
    """

    def __init__(self, language: Language, inputs: Sequence[Value], rng: random.Random) -> None:
        self._language = language
        self._inputs = inputs
        self._rng = rng
        self._operations = {
            (operation.name, len(operation.takes)): operation for operation in language.operations
        }

    def sample_formula(self) -> Value | None:
        """Returns a string-valued formula, or None if the sampled one is invalid on the inputs."""
        rng = self._rng
        edit = self._sample_edit
        try:
            return self._expand_one(
                (8, lambda: self._sample_chain(rng.choice([1, 1, 1, 2, 2, 3]))),
                (7, self._sample_concatenation),
                (1.5, lambda: edit(self._sample_concatenation())),
                (1.5, lambda: edit(edit(self._sample_chain(rng.randrange(2))))),
                (0.6, lambda: self._apply("To_Text", self._sample_integer())),
                (8, self._sample_conditional),
                (0.8, self._sample_padding),
            )
        except ValueError:
            return None

    def _expand_one(self, *productions: tuple[float, Callable[[], Value]]) -> Value:
        """Draws one of the (weight, function) `productions`, and returns the function's result."""
        return choose_weighted(self._rng, *productions)()

    def _apply(self, name: str, *arguments: Argument) -> Value:
        values = list(map(self._to_value, arguments))
        result = self._language.apply(self._operations[name, len(values)], values)
        if result is None or any(result.key == value.key for value in values):
            raise ValueError
        return result

    def _to_value(self, argument: Argument) -> Value:
        """Returns `argument` as an expression. A Python literal becomes a constant or a sum."""
        if isinstance(argument, Value):
            return argument
        # The language's integer constants are 0 to 3 and 99, so any other is a sum.
        if isinstance(argument, int) and 3 < argument < 99:
            addend = 3 if argument < 7 else argument // 2
            return self._apply("Add", argument - addend, addend)
        return Value((argument,) * len(self._inputs[0].results))

    def _sample_count(self) -> int:
        return self._rng.choice(COUNTS)

    def _sample_needle(self, text: Value, in_every_row: bool = True) -> Argument:
        """Returns a punctuation character, a word or another input that occurs in `text`."""
        token_sets = [set(re.findall(r"[^\W_]+|.", row)) for row in text.results]
        tokens = sorted(set.intersection(*token_sets))
        if not in_every_row:
            tokens += sorted(token for token in set.union(*token_sets) if not token.isalnum())
        contained_inputs = [
            variable
            for variable in self._inputs
            if variable != text and all(map(str.__contains__, text.results, variable.results))
        ]
        options: list[Argument] = [*tokens, *contained_inputs, *contained_inputs]
        return self._rng.choice(options or [" "])

    def _sample_literal(self) -> str:
        word = sample_word(self._rng, 6)
        word_variants = [word, f"{word.title()} ", f" {word}", f"@{word}."]
        return self._rng.choice([*PUNCTUATION, *PUNCTUATION, *word_variants, "0"])

    def _sample_position(self, text: Value) -> Value:
        """Returns the position of a needle's first, second or later occurrence in `text`."""
        apply = self._apply
        needle = self._sample_needle(text)
        return self._expand_one(
            (6, lambda: apply("Find", needle, text)),
            (1, lambda: apply("Find", needle, text, apply("Add", apply("Find", needle, text), 1))),
            (0.4, lambda: apply("Find", needle, text, self._sample_count())),
        )

    def _sample_substring(self, text: Value) -> Value:
        apply = self._apply
        sample_count = self._sample_count
        rng = self._rng

        def sample_before() -> Value:
            return apply("Minus", self._sample_position(text), rng.choice([1, 1, 1, 1, 1, 2]))

        def sample_after() -> Value:
            return apply("Add", self._sample_position(text), rng.choice([1, 1, 1, 1, 1, 2, 2, 3]))

        def sample_near_end() -> Value:
            return apply("Minus", apply("Len", text), sample_count())

        def sample_between_needles() -> Value:
            start = sample_after()
            return apply("Mid", text, start, apply("Minus", self._sample_position(text), start))

        def sample_last_field() -> Value:
            """Uses the spreadsheet idiom that widens each delimiter into a run of spaces."""
            widths: list[Argument] = [apply("Len", text), 9, 12]
            width = rng.choice(widths)
            spread = apply("Substitute", text, self._sample_needle(text), apply("Rept", " ", width))
            return apply("Trim", apply("Right", spread, width))

        def sample_fixed_range() -> Value:
            start = sample_count()
            return apply("Mid", text, start, rng.choice([sample_count(), sample_count(), 99]))

        start_samplers = [sample_after, sample_after, sample_before, sample_near_end]
        length_samplers = [sample_before, sample_near_end]
        return self._expand_one(
            (1, sample_last_field),
            (3, lambda: apply("Left", text, sample_count())),
            (2, lambda: apply("Right", text, sample_count())),
            (2, sample_fixed_range),
            (4, lambda: apply("Left", text, sample_before())),
            (1.5, lambda: apply("Left", text, self._sample_position(text))),
            (1.2, lambda: apply("Left", text, sample_near_end())),
            (4, lambda: apply("Mid", text, sample_after(), 99)),
            (1.5, lambda: apply("Mid", text, rng.choice(start_samplers)(), sample_count())),
            (
                1,
                lambda: apply(
                    "Mid", text, self._sample_position(text), rng.choice([sample_count(), 99])
                ),
            ),
            (0.8, lambda: apply("Mid", text, sample_count(), rng.choice(length_samplers)())),
            (3, sample_between_needles),
            (0.7, lambda: apply("Replace", text, 1, self._sample_position(text), "")),
        )

    def _sample_edit(self, text: Value) -> Value:
        """Returns `text` with a substitution, a replacement, a case change or a trim."""
        apply = self._apply
        sample_count = self._sample_count
        rng = self._rng
        replacements: list[Argument] = ["", "", self._sample_literal(), self._sample_literal()]
        new = rng.choice([*replacements, rng.choice(self._inputs)])
        start_samplers: list[Callable[[], Argument]] = [
            sample_count,
            sample_count,
            lambda: self._sample_position(text),
            lambda: apply("Len", text),
        ]
        sample_start = rng.choice(start_samplers)
        return self._expand_one(
            (5, lambda: apply("Substitute", text, self._sample_needle(text, False), new)),
            (0.5, lambda: apply("Substitute", text, self._sample_substring(text), new)),
            (
                1,
                lambda: apply(
                    "Substitute", text, self._sample_needle(text), new, rng.randint(1, 3)
                ),
            ),
            (
                2,
                lambda: apply(
                    "Replace", text, sample_start(), rng.choice([0, 0, 1, sample_count()]), new
                ),
            ),
            (3, lambda: apply(rng.choice(["Lower", "Upper", "Proper"]), text)),
            (1, lambda: apply("Trim", text)),
        )

    def _sample_chain(self, length: int) -> Value:
        """Returns an input after `length` substring or edit operations."""
        text = self._rng.choice(self._inputs)
        transforms = [self._sample_substring, self._sample_substring, self._sample_edit]
        for _ in range(length):
            text = self._rng.choice(transforms)(text)
        return text

    def _sample_concatenation(self) -> Value:
        """Returns a left-associated concatenation, so that the policy learns a single order."""
        rng = self._rng
        parts: list[Argument] = []
        if rng.random() < 0.25:
            parts.append(self._sample_literal())
        for _ in range(rng.choice([1, 1, 2, 2, 2, 2, 3])):
            parts.append(self._sample_chain(rng.choice([0, 0, 1, 1, 1, 1, 2])))
            if rng.random() < 0.65:
                parts.append(self._sample_literal())
        may_end_with_literal = rng.random() < 0.35
        if not (may_end_with_literal or isinstance(parts[-1], Value)):
            parts.pop()
        result = parts[0]
        for part in parts[1:]:
            result = self._apply("Concatenate", result, part)
        return self._to_value(result)

    def _sample_integer(self) -> Value:
        """Returns a length, a position, an occurrence count or a field count."""
        apply = self._apply
        text = self._sample_chain(self._rng.choice([0, 0, 0, 1]))

        def sample_occurrence_count() -> Value:
            length = apply("Len", text)
            without_needle = apply("Substitute", text, self._sample_needle(text, False), "")
            return apply("Minus", length, apply("Len", without_needle))

        return self._expand_one(
            (2, lambda: apply("Len", text)),
            (1, lambda: self._sample_position(text)),
            (1, sample_occurrence_count),
            (1, lambda: apply("Add", sample_occurrence_count(), 1)),
        )

    def _sample_conditional(self) -> Value:
        apply = self._apply
        rng = self._rng
        text = self._sample_chain(rng.randrange(2))
        variable = rng.choice(self._inputs)
        condition = self._expand_one(
            (2, lambda: apply("Exact", text, rng.choice([variable, "", rng.choice(text.results)]))),
            (2, lambda: apply("Exact", variable, self._sample_edit(variable))),
            (
                2,
                lambda: apply(
                    rng.choice(["Gt", "Gte"]), self._sample_integer(), self._sample_count()
                ),
            ),
            (1, lambda: apply("Gt", apply("Len", text), apply("Len", variable))),
        )
        branch_samplers: list[Callable[[], Argument]] = [
            lambda: self._sample_chain(rng.randrange(2)),
            self._sample_concatenation,
            lambda: sample_word(rng),
            lambda: "",
        ]
        if_true = rng.choice(branch_samplers)()
        if_false = rng.choice(branch_samplers)()
        return apply("If", condition, if_true, if_false)

    def _sample_padding(self) -> Value:
        """Returns an input, or a substring of it, after a run of one fill character."""
        apply = self._apply
        rng = self._rng
        text = rng.choice(self._inputs)
        length = apply("Len", text)
        fill_count = rng.choice([length, apply("Minus", self._sample_count(), length)])
        fill = apply("Rept", rng.choice("0*-. "), fill_count)
        return apply("Concatenate", fill, rng.choice([text, self._sample_substring(text)]))
