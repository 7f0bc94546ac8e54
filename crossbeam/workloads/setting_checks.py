"""The validation of settings that depends on `init_from`, on the data, or on a resumed run.

A setting is unread if the workload never uses its value, as `lm` never uses `dpo.beta`.
"""

import copy

from crossbeam.config import CODE_PREFIX, Config, flatten, override, unread, usage, validate_config
from crossbeam.config.unread import Settings
from crossbeam.data import files
from crossbeam.data.chat import conversations
from crossbeam.data.tabular import text_rows, unread_columns
from crossbeam.data.tabular.unread_columns import ColumnCheckConfig
from crossbeam.data.text.dataset import TextDataset
from crossbeam.errors import InputError
from crossbeam.interop.hf import config_conversion
from crossbeam.workload import Workload


def validate_not_replaced(config: Config, user_settings: Settings) -> None:
    """Raises InputError if `init_from` has replaced one of the `user_settings` in `config`."""
    values = flatten(config)
    resolved_model = config_conversion.resolve_derived_fields(config.model)
    for name in sorted(user_settings.keys() & unread.get_inherited_names()):
        # A derived size, such as kv_heads=0, equals the number that it stands for.
        resolved_value = getattr(resolved_model, name.removeprefix("model."), values[name])
        if user_settings[name] not in (values[name], resolved_value):
            raise InputError(
                f"{name}={user_settings[name]} has no effect: init_from={config.init_from} sets "
                f"it to {values[name]}; remove the setting"
            )


def restore_unread_settings(config: Config, stored_settings: Settings, is_chat: bool) -> None:
    """Resets each unread setting to its stored value, so that a resume reports no change in it."""
    values = flatten(config)
    restored_values = {}
    for name in usage.USAGE.keys() & stored_settings.keys():
        stored_value = stored_settings[name]
        is_code = any(str(value).startswith(CODE_PREFIX) for value in (values[name], stored_value))
        if is_code or unread.are_equal(values[name], stored_value):
            continue
        if _is_unread_at_both_values(config, name, stored_value, is_chat):
            restored_values[name] = stored_value
    if restored_values:
        validate_config(override(config, restored_values, explicit=False))


def _is_unread_at_both_values(config: Config, name: str, value: object, is_chat: bool) -> bool:
    """Returns whether the setting `name` is unread both at its current value and at `value`."""
    if not usage.explain_unread(config, name, is_chat):
        return False
    try:
        changed_config = validate_config(override(copy.deepcopy(config), {name: value}))
    except InputError:
        return False
    return bool(usage.explain_unread(changed_config, name, is_chat))


def validate_new_tables(
    config: Config, stored_settings: Settings, is_chat: bool, workload: Workload | None = None
) -> None:
    """Checks for unread columns in a built-in workload's tables, unless the run already used them.

    Args:
        config: The run's config.
        stored_settings: The settings of the run that is resumed or evaluated, if any.
        is_chat: Whether the data holds conversations.
        workload: If its corpus has a prepared token store, `crossbeam prepare` has already checked
            the files in that store.
    """
    data_config = config.data
    workload_name = usage.get_workload_name(config, is_chat)
    if workload_name not in usage.USAGE["data.ignored_columns"].workloads:
        return
    if workload_name == "lm_grpo":  # Its reward function receives every column.
        return
    stored_patterns = files.parse_paths(str(stored_settings.get("data.train", "")))
    stored_patterns += files.parse_paths(str(stored_settings.get("data.eval", "")))
    patterns = files.parse_paths(data_config.train) + files.parse_paths(data_config.eval)
    table_groups = [
        unread_columns.list_tables(pattern)
        for pattern in patterns
        if pattern not in stored_patterns
    ]
    if any(table_groups) and workload_name in usage.USAGE["data.store"].workloads:
        prepared_files = _find_prepared_files(workload)
        table_groups = [
            [path for path in paths if path not in prepared_files] for paths in table_groups
        ]
    check_config = ColumnCheckConfig.from_config(config)
    if workload_name in (usage.LM_CHATS, "lm_dpo"):
        # These read different columns in each row, so they log the unread ones themselves.
        mask_columns = conversations.FLAG_COLUMNS if workload_name == usage.LM_CHATS else ()
        unread_columns.validate_columns(
            table_groups, check_config, [], True, mask_columns, logs_unread=False
        )
        return
    names = [*text_rows.parse_column_names(data_config.text), data_config.label.strip()]
    columns = [name for name in names if name]
    unread_columns.validate_columns(table_groups, check_config, columns, data_config.header)


def _find_prepared_files(workload: Workload | None) -> set[str]:
    """Returns the files whose tokens are in a prepared store, and which a run must not read."""
    try:
        corpus: TextDataset | None = getattr(workload, "corpus", None)
        stores = corpus.list_prepared_stores() if corpus else []
    except InputError:  # The workload reports this error when it reads its data.
        return set()
    return {path for store in stores if store.manifest for path in store.files}
