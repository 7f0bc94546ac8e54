"""Rejects the `--config.NAME=VALUE` flags that a command on a stored run would ignore."""

import os
from collections.abc import Mapping

from crossbeam.config import Config, flatten, unread, usage
from crossbeam.errors import InputError


def validate_overrides(
    command: str, stored_settings: Mapping[str, object], config: Config, workdir: str
) -> None:
    """Raises InputError if `config` differs from `stored_settings` in a setting that is not read.

    Args:
        command: A key of `usage.UNREAD_BY_COMMAND`.
        stored_settings: The run's settings, before the flags.
        config: The run's config, after the flags.
        workdir: The run's directory.
    """
    from crossbeam.data.chat.conversations import CHAT_COLUMNS_ASSET
    from crossbeam.storage.run_directory import RunDirectory
    from crossbeam.workloads import setting_checks

    changed_settings = {
        name: value
        for name, value in flatten(config).items()
        if _normalize_value(name, value) != _normalize_value(name, stored_settings[name])
    }
    if not changed_settings or usage.get_workload_name(config) is None:
        return
    is_chat = CHAT_COLUMNS_ASSET in RunDirectory(workdir).read_assets()
    user_settings = unread.find_user_settings(config, [stored_settings])
    unread.validate_settings_are_read(config, user_settings, is_chat)
    for name, value in changed_settings.items():
        if not usage.is_read_by_command(config, command, name):
            raise InputError(
                f"{name}={value} has no effect: {command} does not read it, and the run has "
                f"{name}={stored_settings[name]}; remove the flag"
            )
    if "data.eval" in changed_settings:
        setting_checks.validate_new_tables(config, stored_settings, is_chat)


def _normalize_value(name: str, value: object) -> object:
    """Makes paths absolute, as `train` stores them, so that its flag file is accepted."""
    from crossbeam.data import files

    if name in ("data.train", "data.eval", "data.store") and value:
        return files.map_paths(str(value), os.path.abspath)
    return value
