"""Reads what a run has written to its directory."""

import json
from pathlib import Path

from crossbeam.analysis.inspection import describe_run
from support.processes import wait_until


def read_metrics(workdir):
    """Returns the complete rows of metrics.jsonl, which may still be growing."""
    path = Path(workdir) / "metrics.jsonl"
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def read_training_result(workdir):
    """Returns the state digest, data position and metrics, which bitwise-equal runs share."""
    metrics = [
        {name: value for name, value in row.items() if not name.startswith("perf/")}
        for row in read_metrics(workdir)
    ]
    description = describe_run(workdir)
    return description["state_digest"], description["examples_consumed"], metrics


def wait_for_step(workdir, step, *processes):
    """Waits until the run has logged `step`. Fails if one of `processes` exits first."""
    wait_until(lambda: any(row["step"] >= step for row in read_metrics(workdir)[-1:]), *processes)


def read_directory_contents(directory):
    """Returns the bytes of every file but the logs and the lock, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.suffix != ".log" and path.name != "lock"
    }
