"""Expands a recipe, its overrides and a sweep into units, each with a config and a workdir."""

import copy
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence

from etils import epath

from crossbeam.config import Config, flatten, recipes
from crossbeam.errors import InputError
from crossbeam.storage.content_hash import hash_json

MAX_UNIT_COUNT = 10_000
MAX_NAME_LENGTH = 100

# The swept settings of one unit: each value as a flag would spell it, by dotted name.
type SweepPoint = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Unit:
    """One run of a sweep, or one worker of `crossbeam prepare`.

    Attributes:
        name: The name that messages and `crossbeam status` show.
        workdir: The unit's directory.
        flags: The command-line flags that its job gets.
        config: The recipe's config with those flags applied.
    """

    name: str
    workdir: epath.Path
    flags: list[str]
    config: Config


def get_setting_name(flag: str) -> str:
    """Returns the NAME in `--config.NAME=VALUE`."""
    return flag.partition(".")[2].partition("=")[0]


def split_values(text: str) -> list[str]:
    """Splits the values of a `--sweep` at commas, except inside brackets or a fully quoted value.

    >>> split_values("(1,2),(3,4)"), split_values("'a,b',it's")
    (['(1,2)', '(3,4)'], ['a,b', "it's"])
    """
    values = []
    while True:
        if quoted := re.match(r"""(['"])(.*?)\1(?=,|\Z)""", text, re.DOTALL):
            end = quoted.end()
            values.append(quoted[2])
        else:
            end = _find_top_level_comma(text)
            values.append(text[:end])
        if end == len(text):
            return values
        text = text[end + 1 :]


def _find_top_level_comma(text: str) -> int:
    """Returns the index of the first comma outside brackets, or `len(text)` if there is none."""
    depth = 0
    for index, character in enumerate(text):
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        elif character == "," and depth <= 0:
            return index
    return len(text)


def expand_points(
    recipe_points: Sequence[Mapping[str, object]], sweep_flags: Sequence[str]
) -> list[SweepPoint]:
    """Returns the Cartesian product of the config file's points and each `--sweep`.

    Args:
        recipe_points: The result of the config file's `get_sweep()`, which may be empty.
        sweep_flags: The value of each `--sweep`, as `NAME=A,B,...`.

    Raises:
        InputError: A flag is malformed, a setting is swept twice, or the sweep is too large.
    """
    recipe_axis = [{name: str(value) for name, value in point.items()} for point in recipe_points]
    axes = [recipe_axis or [{}]]
    swept_names = {name for point in recipe_points for name in point}
    for flag in sweep_flags:
        name, separator, values = flag.removeprefix("config.").partition("=")
        if not separator or name in swept_names:
            raise InputError(
                f"--sweep={flag} has no values or repeats a swept field; sweep each field once, as "
                "in --sweep=optimizer.lr=1e-3,3e-3"
            )
        swept_names.add(name)
        axes.append([{name: value} for value in split_values(values)])
    unit_count = math.prod(map(len, axes))
    if unit_count > MAX_UNIT_COUNT:
        raise InputError(
            f"the sweep has {unit_count:,} units, but the limit is {MAX_UNIT_COUNT:,}; sweep fewer "
            "values"
        )
    return [
        {name: value for partial_point in combination for name, value in partial_point.items()}
        for combination in itertools.product(*axes)
    ]


def create_units(
    base_config: Config, overrides: Sequence[str], points: Sequence[SweepPoint], workdir: epath.Path
) -> list[Unit]:
    """Returns one unit for each of `points`.

    Args:
        base_config: The recipe's config, which is not modified.
        overrides: The `--config.NAME=VALUE` flags of all units. A swept value takes precedence.
        points: The sweep. A single empty point gives one unit, which runs in `workdir` itself.
        workdir: The parent of the units' directories.

    Raises:
        InputError: A value is invalid, or two points have the same settings.
    """
    units: dict[str, Unit] = {}
    for point in points:
        swept_flags = [f"--config.{name}={value}" for name, value in point.items()]
        flags = [flag for flag in overrides if get_setting_name(flag) not in point] + swept_flags
        try:
            config = recipes.apply_flags(copy.deepcopy(base_config), flags)
        except InputError as error:
            prefix = f"with {' '.join(swept_flags)}: " if swept_flags else ""
            raise InputError(f"{prefix}{error}") from None
        name = _format_unit_name(config, point)
        if not name and len(points) > 1:
            raise InputError("the sweep has an empty point among others; give it a setting")
        if name in units:
            raise InputError(f"the sweep contains {name} twice; remove the duplicate")
        units[name] = Unit(name or workdir.name, workdir / name, flags, config)
    return list(units.values())


def _format_unit_name(config: Config, point: SweepPoint) -> str:
    """Returns a directory name that lists the swept settings.

    It uses the parsed values in sorted order, so `1e-3` and `0.001` name the same unit, in whatever
    order the flags are written.
    """
    settings = flatten(config)
    full_name = ",".join(f"{name}={settings[name]}" for name in sorted(point) if name in settings)
    safe_name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", full_name)[:MAX_NAME_LENGTH]
    if safe_name == full_name:
        return safe_name
    return f"{safe_name}-{hash_json(full_name)[:8]}"


def create_prepare_units(units: Sequence[Unit], worker_count: int) -> list[Unit]:
    """Returns the workers that run `crossbeam prepare` on the data of the only unit in `units`."""
    if len(units) > 1:
        raise InputError(
            f"--prepare does not support a sweep of {len(units)} units; remove --sweep"
        )
    (unit,) = units
    return [
        Unit(
            name=f"prepare-{index}",
            workdir=unit.workdir / f"prepare-{index}",
            flags=[*unit.flags, f"--workers={worker_count}", f"--worker={index}"],
            config=unit.config,
        )
        for index in range(worker_count)
    ]
