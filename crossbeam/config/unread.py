"""Rejects a setting that the user chose and that nothing reads, as declared in usage.py.

A value is the user's choice unless it is a default or a preset. A preset is a value of a stored
run or of `init_from`, or one that a config file set and that was read under that file's settings.

A setting is unread if the workload never uses its value, as `lm` never uses `dpo.beta`.
"""

import functools
import json
import logging
from collections.abc import Iterable, Mapping

from crossbeam.config import usage
from crossbeam.config.fields import Config
from crossbeam.config.settings import add_presets, flatten, get_field_metadata, get_presets
from crossbeam.errors import InputError

log = logging.getLogger(__name__)

Settings = Mapping[str, object]  # Values by dotted name, as `flatten` returns them.


@functools.cache
def _get_defaults() -> Settings:
    return flatten(Config())


@functools.cache
def get_inherited_names() -> frozenset[str]:
    """Returns the names of the settings that `init_from` replaces."""
    inherited = [name for name, metadata in get_field_metadata().items() if metadata.inherited]
    return frozenset([*inherited, "data.tokenizer", "data.image_size"])


def are_equal(first: object, second: object) -> bool:
    """Returns whether two values are equal once stored, where a tuple becomes a list."""
    return json.loads(json.dumps(first, default=str)) == json.loads(json.dumps(second, default=str))


def _get_changed_settings(config: Config) -> dict[str, object]:
    """Returns the settings of `usage.USAGE` that differ from their defaults."""
    values = flatten(config)
    defaults = _get_defaults()
    return {name: values[name] for name in usage.USAGE if values[name] != defaults[name]}


def record_recipe_values(config: Config) -> None:
    """Records the recipe's values as presets, so that a later flag may make them unread."""
    replaced = get_inherited_names() if config.init_from else frozenset()
    presets = {
        name: value
        for name, value in _get_changed_settings(config).items()
        if usage.is_read(config, name) and name not in replaced
    }
    add_presets(config, presets)


def find_user_settings(config: Config, stored_runs: Iterable[Settings] = ()) -> dict[str, object]:
    """Returns the values that differ from the default, the preset and each of `stored_runs`."""
    settings = _get_changed_settings(config)
    for accepted in (get_presets(config), *stored_runs):
        for name in settings.keys() & accepted.keys():
            if are_equal(settings[name], accepted[name]):
                del settings[name]
    return settings


def validate_settings_are_read(
    config: Config, settings: Settings, is_chat: bool = False, check_conditions: bool = True
) -> None:
    """Raises InputError, naming each of `settings` that the workload of `config` does not read."""
    problems = []
    for name, value in settings.items():
        reason = usage.explain_unread(config, name, is_chat, check_conditions)
        if reason and not usage.is_implied(config, name, is_chat):
            problems.append(f"{name}={value} has no effect: {reason}")
    if problems:
        remedy = "remove the setting" if len(problems) == 1 else "remove these settings"
        raise InputError("; ".join([*problems, remedy]))


def log_unread_presets(config: Config, is_chat: bool) -> None:
    """Logs the values of the recipe or of the stored run that the other settings leave unread."""
    unread = [
        f"{name}={value}"
        for name, value in _get_changed_settings(config).items()
        if usage.explain_unread(config, name, is_chat)
    ]
    if unread:
        log.info("Under these settings, nothing reads %s.", ", ".join(unread))
