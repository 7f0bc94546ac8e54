"""The declaration of a subcommand."""

import dataclasses
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from absl.flags import FlagValues

if TYPE_CHECKING:
    from crossbeam.cli.arguments import Arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand of `crossbeam`.

    Attributes:
        name: The name on the command line.
        summary: One sentence for `--help`.
        execute: Runs the command. It imports its own dependencies, so that `--help` is fast.
        required_flags: The flags that must be set, as keys of `FLAG_DEFINITIONS`.
        optional_flags: The other flags that the command accepts.
        get_waived_flags: Returns the `required_flags` that other flags make unnecessary.
        positional_usage: The positional arguments as `--help` shows them. If it is empty, the
            command accepts none.
    """

    name: str
    summary: str
    execute: "Callable[[Arguments], None]"
    required_flags: tuple[str, ...]
    optional_flags: tuple[str, ...] = ()
    get_waived_flags: Callable[[FlagValues], Collection[str]] = lambda _: ()
    positional_usage: str = ""
