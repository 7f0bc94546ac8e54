"""The `crossbeam launch` command.

A unit is one run of a launch or a sweep, or one worker of `crossbeam prepare`.
"""

import dataclasses
import json
from typing import TYPE_CHECKING

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import print_result
from crossbeam.cli.planning_environment import use_planning_environment
from crossbeam.errors import InputError

if TYPE_CHECKING:
    from crossbeam.cluster.launcher import LaunchPlan


def launch_units(args: Arguments) -> None:
    """Plans the launch, and then submits its jobs or, with `--dry_run`, prints them."""
    flags = args.flags
    if flags.json and not flags.dry_run:
        raise InputError(
            "--json has no effect without --dry_run; remove it, and use `crossbeam status --json`"
        )
    # JAX reads its platform when it is imported, so the launcher is imported inside this block.
    with use_planning_environment(offline=flags.dry_run):
        plan = _create_plan(args)
    if flags.dry_run:
        _print_plan(plan, as_json=flags.json)
        return
    from crossbeam.cluster import work_units

    work_units.launch_experiment(plan, flags.wait)


def _create_plan(args: Arguments) -> "LaunchPlan":
    from crossbeam.cluster.backends.base import BackendOptions
    from crossbeam.cluster.launcher import LaunchPlan, LaunchSpec

    flags = args.flags
    overrides = list(args.overrides)
    if flags.branch_from:
        overrides.append(f"--config.branch_from={flags.branch_from}")
    flag_values = flags.flag_values_dict()
    options = {field.name: flag_values[field.name] for field in dataclasses.fields(BackendOptions)}
    spec = LaunchSpec(
        recipe=flags.config,
        overrides=overrides,
        sweep_flags=flags.sweep,
        workdir=flags.workdir,
        backend_name=flags.backend,
        request=args.parse_accelerator_request(),
        options=BackendOptions(**options),
        allow_change=flags.allow_change,
        offline=flags.dry_run,
        command="prepare" if flags.prepare else "train",
        worker_count=flags.prepare,
    )
    return LaunchPlan(spec)


def _print_plan(plan: "LaunchPlan", as_json: bool) -> None:
    """Prints one JSON object, or else a summary followed by each unit and its job."""
    description = plan.describe()
    if as_json:
        print_result(description, as_json=True)
        return
    units = description.pop("units")
    print_result(description, as_json=False)
    for unit in units:
        job = unit.pop("job")
        print()
        print_result(unit, as_json=False)
        print(job if isinstance(job, str) else json.dumps(job, indent=1))


COMMAND = Command(
    name="launch",
    summary="Run a recipe or a sweep on this machine or a cluster, with automatic restarts.",
    execute=launch_units,
    required_flags=("config", "workdir"),
    optional_flags=(
        "backend",
        "accelerator",
        "hosts",
        "cpu_per_accelerator",
        "ram_per_accelerator",
        "sweep",
        "allow_change",
        "branch_from",
        "prepare",
        "dry_run",
        "json",
        "wait",
        "name",
        "parallel",
        "hours",
        "spot",
        "disk_gb",
        "sbatch",
        "namespace",
        "volume",
        "secret",
        "service_account",
        "project",
        "region",
        "image",
        "registry",
        "base_image",
        "queue",
        "node_selector",
    ),
)
