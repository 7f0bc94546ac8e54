"""Rejects the settings and options of a launch that no job would read.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import dataclasses
from collections.abc import Sequence

from crossbeam.cluster import sweep
from crossbeam.cluster.backends.base import BackendOptions
from crossbeam.cluster.backends.registry import BACKEND_NAMES, load_backend_class
from crossbeam.cluster.sweep import SweepPoint, Unit, get_setting_name
from crossbeam.config import Config, unread, usage
from crossbeam.errors import InputError
from crossbeam.storage import paths
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.workloads.resolution import read_stored_settings_and_assets


def validate_options(backend_name: str, options: BackendOptions) -> None:
    """Raises InputError if `options` has a non-default value that the backend does not read."""
    for field in dataclasses.fields(options):
        name = field.name
        value = getattr(options, name)
        if name == "name" or value in (field.default, []):
            continue
        supporting_backends = [
            candidate
            for candidate in BACKEND_NAMES
            if name in load_backend_class(candidate).option_names
        ]
        if backend_name not in supporting_backends:
            raise InputError(
                f"--{name}={value} has no effect with --backend={backend_name}; remove the flag, "
                f"or use --backend={' or '.join(supporting_backends)}"
            )
        if name in ("registry", "base_image") and options.image:
            raise InputError(
                f"--{name}={value} has no effect, since --image={options.image} is not built; "
                "remove one of the two flags"
            )


def drop_unread_flags(
    base_config: Config, units: Sequence[Unit], points: Sequence[SweepPoint], offline: bool
) -> list[Unit]:
    """Returns `units`, each without the shared flags that only other units read.

    Args:
        base_config: The recipe's config, before any flag.
        units: One unit for each of `points`.
        points: The swept settings of each unit.
        offline: If True, no stored run is read from a bucket.

    Raises:
        InputError: A unit does not read a swept setting, or no unit reads a shared one.
    """
    names = set(map(get_setting_name, units[0].flags))
    read_names = {name for name in names if any(usage.is_read(unit.config, name) for unit in units)}
    validated_units = []
    for unit, point in zip(units, points, strict=True):
        shared_names = read_names - point.keys()
        dropped_names = {name for name in shared_names if not usage.is_read(unit.config, name)}
        if dropped_names:
            flags = [flag for flag in unit.flags if get_setting_name(flag) not in dropped_names]
            (rebuilt_unit,) = sweep.create_units(base_config, flags, [{}], unit.workdir)
            unit = dataclasses.replace(unit, flags=flags, config=rebuilt_unit.config)
        try:
            _validate_settings_are_read(unit, offline)
        except InputError as error:
            hint = ", or list the points in the config file's get_sweep()" if len(point) > 1 else ""
            raise InputError(f"{unit.name}: {error}{hint}") from None
        validated_units.append(unit)
    return validated_units


def _validate_settings_are_read(unit: Unit, offline: bool) -> None:
    """Raises InputError for an unread setting, unless the unit's stored run has the same value."""
    config = unit.config
    # Conditions on the model depend on `init_from`, so `resolve_workload` checks those later.
    deferred_prefixes = ("model.", "kernels") if config.init_from else ()
    unread_names = [
        name
        for name in unread.find_user_settings(config)
        if usage.explain_unread(
            config, name, check_conditions=not name.startswith(deferred_prefixes)
        )
    ]
    if not unread_names:
        return
    stored_settings: unread.Settings = {}
    is_remote = paths.is_remote(unit.workdir) or paths.is_remote(config.branch_from)
    if not (offline and is_remote):
        stored_settings, _ = read_stored_settings_and_assets(config, RunDirectory(unit.workdir))
    new_settings = unread.find_user_settings(config, [stored_settings])
    unread.validate_settings_are_read(
        config, {name: new_settings[name] for name in unread_names if name in new_settings}
    )
