import dataclasses

import pytest

from crossbeam import InputError
from crossbeam.cli.commands import COMMANDS
from crossbeam.cli.flag_definitions import FLAG_DEFINITIONS, define_flags
from crossbeam.cli.parser import parse_command_line
from crossbeam.cluster.backends.base import BackendOptions


def test_overview_is_short_and_lists_the_recipes():
    text = parse_command_line(["--help"]).text
    assert "lm_tiny" in text
    assert len(text.splitlines()) < 25


@pytest.mark.parametrize("name", COMMANDS)
def test_command_help_lists_every_flag(name):
    text = parse_command_line([name, "--help"]).text
    for flag in COMMANDS[name].required_flags + COMMANDS[name].optional_flags:
        assert f"\n  --{flag} " in text


def test_every_defined_flag_belongs_to_a_command():
    used_flags = set()
    for command in COMMANDS.values():
        used_flags.update(command.required_flags, command.optional_flags)
    assert used_flags == set(FLAG_DEFINITIONS)


def test_flag_defaults_equal_backend_option_defaults():
    expected = dataclasses.asdict(BackendOptions(sbatch=[]))
    assert define_flags(expected).flag_values_dict() == expected


def test_override_is_joined_to_its_separate_value():
    args = parse_command_line(["eval", "--config.data.eval", "a.txt", "--workdir", "run"])
    assert args.overrides == ["--config.data.eval=a.txt"]
    assert args.flags.workdir == "run"


@pytest.mark.parametrize(
    "argv",
    [
        ["train", "--config=lm_tiny", "--benchmark=3"],
        ["train", "--workdir=run", "--branch_from=parent@1"],
        ["predict", "--workdir=run", "--input="],
    ],
)
def test_waived_or_empty_required_flag_is_accepted(argv):
    assert parse_command_line(argv).command.name == argv[0]


def test_launch_requires_config_even_with_branch_from():
    with pytest.raises(InputError, match="launch needs --config"):
        parse_command_line(["launch", "--workdir=run", "--branch_from=parent@1"])
