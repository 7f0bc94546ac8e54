"""Rules that forbid a token because of the tokens before it."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class TokenBans:
    """The bans of one prompt. An instance serves as `Prompt.get_banned_tokens`.

    Attributes:
        prompt: The prompt's tokens.
        end_tokens: The tokens that end generation.
        min_new_tokens: End tokens are banned until there are this many new tokens.
        sequences: Token sequences that must not be completed.
        first_tokens: Tokens that must not be the first new token.
        ngram_size: If not 0, no n-gram of this size may occur twice.
    """

    prompt: list[int]
    end_tokens: Sequence[int]
    min_new_tokens: int = 0
    sequences: Sequence[list[int]] = ()
    first_tokens: Sequence[int] = ()
    ngram_size: int = 0

    @property
    def has_rules(self) -> bool:
        """Whether any token can be banned."""
        return bool(self.min_new_tokens or self.sequences or self.first_tokens or self.ngram_size)

    def __call__(self, new_tokens: list[int]) -> list[int]:
        """Returns the tokens that may not follow the prompt and `new_tokens`."""
        tokens = self.prompt + new_tokens
        banned = [sequence[-1] for sequence in self.sequences if _has_suffix(tokens, sequence[:-1])]
        if not new_tokens:
            banned += self.first_tokens
        if len(new_tokens) < self.min_new_tokens:
            banned += self.end_tokens
        if self.ngram_size:
            for start in range(len(tokens) - self.ngram_size + 1):
                *prefix, last_token = tokens[start : start + self.ngram_size]
                if _has_suffix(tokens, prefix):
                    banned.append(last_token)
        return banned


def _has_suffix(tokens: list[int], suffix: list[int]) -> bool:
    return not suffix or tokens[-len(suffix) :] == suffix
