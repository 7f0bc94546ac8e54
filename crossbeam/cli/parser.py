"""Parses the command line, and formats the help text."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from absl import flags

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.commands import COMMANDS
from crossbeam.cli.flag_definitions import define_flags
from crossbeam.config import Config, flatten, recipes
from crossbeam.errors import InputError, suggest_name

HELP_FLAGS = frozenset({"--help", "-h", "--helpfull"})


class HelpRequest(NamedTuple):
    """The result of a command line that asks for help, or that is empty."""

    text: str


def parse_command_line(argv: Sequence[str]) -> Arguments | HelpRequest:
    """Parses `argv`, which excludes the program's name. `--flagfile=FILE` is expanded first.

    Raises:
        InputError: The command or a flag is unknown, a value is invalid, or a flag is missing.
    """
    try:
        return _parse_expanded_args(flags.FlagValues().read_flags_from_files(argv))
    except flags.Error as error:
        raise InputError(str(error)) from None


def _parse_expanded_args(args: list[str]) -> Arguments | HelpRequest:
    is_help_requested = not HELP_FLAGS.isdisjoint(args)
    command_name = next((arg for arg in args if arg in COMMANDS), None)
    if command_name is None:
        if is_help_requested or args in ([], ["help"]):
            return HelpRequest(_format_overview())
        raise InputError(f"there is no command {args[0]}; {suggest_name(args[0], COMMANDS)}")
    command = COMMANDS[command_name]
    flag_values = define_flags(command.required_flags + command.optional_flags)
    if is_help_requested:
        return HelpRequest(_format_command_help(command, flag_values))

    args.remove(command_name)
    overrides: list[str] = []
    if "config" in flag_values:
        overrides, args = _split_overrides(args)
    positional_args = _parse_flags(command, flag_values, args)
    _validate_required_flags(command, flag_values)
    return Arguments(command, flag_values, overrides, positional_args)


def _split_overrides(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the `--config.NAME` overrides, each joined to its value, and the other arguments."""
    overrides = []
    other_args = []
    expects_value = False
    for arg in args:
        is_override = re.match(r"--?(no)?config\.", arg) is not None
        if is_override:
            overrides.append(arg)
        elif expects_value and not arg.startswith("--"):
            overrides[-1] += f"={arg}"
        else:
            other_args.append(arg)
        expects_value = is_override and "=" not in arg
    return overrides, other_args


def _parse_flags(command: Command, flag_values: flags.FlagValues, args: Sequence[str]) -> list[str]:
    """Parses `args` into `flag_values`, and returns the positional arguments."""
    try:
        _, *positional_args = flag_values(["crossbeam", *args])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        if name in flatten(Config()):
            hint = f"did you mean --config.{name}?"
        else:
            hint = suggest_name(name, flag_values)
        raise InputError(f"{command.name} has no flag --{name}; {hint}") from None
    if positional_args and not command.positional_usage:
        raise InputError(f"unexpected argument {positional_args[0]!r}; write flags as --name=value")
    return positional_args


def _validate_required_flags(command: Command, flag_values: flags.FlagValues) -> None:
    waived_flags = command.get_waived_flags(flag_values)
    for name in command.required_flags:
        flag = flag_values[name]
        # An empty --input is a valid prompt. Any other empty value counts as missing.
        is_missing = flag.value is None if name == "input" else not flag.value
        if is_missing and name not in waived_flags:
            raise InputError(f"{command.name} needs --{name}: {flag.help}")


def _format_overview() -> str:
    lines = ["usage: crossbeam COMMAND [--help] [FLAGS]", ""]
    lines += [f"  {command.name:8} {command.summary}" for command in COMMANDS.values()]
    return "\n".join(lines + _format_config_help())


def _format_command_help(command: Command, flag_values: flags.FlagValues) -> str:
    required_usage = [f"--{name}={name.upper()}" for name in command.required_flags]
    usage = " ".join(filter(None, [command.name, command.positional_usage, *required_usage]))
    lines = [f"usage: crossbeam {usage}", "", command.summary, ""]
    lines += [f"  --{name:20} {flag_values[name].help}" for name in flag_values]
    if "config" in flag_values:
        lines += _format_config_help()
    return "\n".join(lines)


def _format_config_help() -> list[str]:
    return [
        "",
        *textwrap.wrap(f"Recipes: {', '.join(recipes.list_recipes())}", width=90),
        "--config.NAME=VALUE overrides a setting; --flagfile=FILE reads flags from a file.",
    ]
