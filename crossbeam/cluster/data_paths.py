"""Checks, before anything is submitted, that jobs will be able to read their data.

The snapshot is the archived copy of the user's project files from which a job runs.
"""

import os
from collections.abc import Sequence

from crossbeam.cluster.backends.base import Backend
from crossbeam.cluster.project import Project
from crossbeam.config import Config
from crossbeam.data import files
from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.workloads.registry import WORKLOADS_WITH_GENERATED_DATA


def get_data_settings(config: Config) -> dict[str, str]:
    """Returns the settings whose paths are redirected into a project's snapshot, by name."""
    return {"data.train": config.data.train, "data.eval": config.data.eval}


def collect_data_paths(configs: Sequence[Config]) -> set[str]:
    """Returns the paths and glob patterns in the `data.train` and `data.eval` of `configs`."""
    values = {value for config in configs for value in get_data_settings(config).values()}
    return {path for value in values for path in files.parse_paths(value)}


def exists_locally(path: str) -> bool:
    """Returns whether the path or glob pattern `path` matches a file on this machine."""
    try:
        return not paths.is_remote(path) and bool(files.find_matches(path))
    except InputError:
        return False


def validate_data_paths(
    configs: Sequence[Config], backend: Backend, project: Project | None, offline: bool
) -> None:
    """Raises InputError if an input of one of `configs` is missing, or out of its job's reach.

    Args:
        configs: The config of each unit.
        backend: The backend that will run the jobs.
        project: The project whose snapshot may contain some of the inputs.
        offline: If True, remote paths are assumed to exist.
    """
    built_in_configs = [config for config in configs if isinstance(config.workload, str)]
    for config in built_in_configs:
        if not config.data.train and config.workload not in WORKLOADS_WITH_GENERATED_DATA:
            raise InputError("data.train is empty, so there is no data; set --config.data.train")
    # Only a built-in workload's data settings are certain to be paths. Any other value is treated
    # as a path if it exists.
    data_paths = collect_data_paths(configs)
    possible_paths = data_paths.union(*map(_list_model_inputs, configs))
    input_paths = collect_data_paths(built_in_configs) | set(filter(os.path.exists, possible_paths))
    for path in sorted(input_paths):
        # A data path is redirected into the snapshot, and a relative path resolves there anyway.
        resolves_in_snapshot = path in data_paths or not os.path.isabs(path)
        if project and project.contains_data(path) and resolves_in_snapshot:
            continue
        is_remote = paths.is_remote(paths.resolve_data_path(path))
        backend.validate_path(path, "data")
        can_check_existence = not offline if is_remote else backend.shares_filesystem
        if can_check_existence:
            files.find_matches(path)  # This raises InputError if nothing matches.


def _list_model_inputs(config: Config) -> list[str]:
    """Returns the values of the other settings that may be paths."""
    init_from_without_step = config.init_from.rpartition("@")[0]
    return [
        config.data.tokenizer,
        config.data.chat_template,
        config.init_from,
        init_from_without_step,
    ]
