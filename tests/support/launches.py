"""Command lines and dry runs of `crossbeam launch`."""

import contextlib
import io
import json

from crossbeam import cli
from crossbeam.cluster.unit_status import describe_units
from support.tiny_configs import build_toy_train_args, build_train_args


def build_launch_args(workdir, text):
    """Returns the command line that launches a tiny language model on the file `text`."""
    _, *flags = build_train_args(workdir, text)
    return ["launch", *flags]


def build_toy_launch_args(directory, workload, source="", **changes):
    """Returns `build_toy_train_args(...)` as a `launch` command."""
    _, *flags = build_toy_train_args(directory, workload, source, **changes)
    return ["launch", *flags]


def run_dry_launch(*args):
    """Runs the `launch` command line `args` as a dry run in this process, and returns the plan."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        cli.run_command([*args, "--dry_run", "--json"])
    return json.loads(stdout.getvalue())


def plan_launch(workdir, text, *flags):
    """Returns the plan for a tiny language model, with the further `flags`."""
    return run_dry_launch(*build_launch_args(workdir, text), *flags)


def get_unit_states(workdir):
    return [unit["state"] for unit in describe_units(workdir)]
