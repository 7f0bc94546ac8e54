"""Times each stage of every workload, through both interfaces and beside PyTorch.

Each side is a process that prints a line as it reaches each stage, and is timed from outside.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness, stage_jobs
from benchmarks.stage_jobs import Job

type Seconds = dict[str, float]  # By the name of a stage or of an event.

STAGES = [
    "start-up",
    "data",
    "compile",
    "step",
    "evaluation",
    "save",
    "resume",
    "predict",
    "export",
]
# The start of the output line that signals each event.
EVENT_PATTERNS = {
    "reading": "Reading the data",
    "starting": "Starting /",
    "ready": "Ready to step",
    "evaluating": "Evaluating",
    "evaluated": r"step \d+/\d+: .*eval/",
    "finished": "Finished",
    "loaded": "Loaded",
    "predicted": "Predicted",
    "exported": "Exported",
}


def record_events(command: Sequence[str], kill_at: str = "") -> Seconds:
    """Returns the seconds from the process's start to the last occurrence of each event.

    If `kill_at` names an event, the process is killed when it occurs.
    """
    events = {}
    lines = []
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        for line in process.stdout:
            lines.append(line)
            for event, pattern in EVENT_PATTERNS.items():
                if re.match(pattern, line):
                    events[event] = time.perf_counter() - start
            if kill_at in events:
                process.kill()
                return events
    if process.returncode or kill_at:
        raise SystemExit(f"{' '.join(command)} failed:\n{''.join(lines[-40:])}")
    return events


def compute_training_stages(events: Seconds, workdir: Path) -> Seconds:
    """Returns the stages up to the save. `compile` is all non-step time, with initialization."""
    total_step_seconds = sum(row["perf/step_s"] for row in harness.read_metrics(workdir))
    return {
        "start-up": events["reading"],
        "data": events["starting"] - events["reading"],
        "compile": events["evaluating"] - events["starting"] - total_step_seconds,
        "step": harness.compute_steady_median(workdir, "perf/step_s"),
        "evaluation": events["evaluated"] - events["evaluating"],
        "save": events["finished"] - events["evaluated"],
    }


def time_command_line(job: Job, workdir: Path) -> Seconds:
    """Times `train`, a resume, `predict` and `export`, each as a separate command."""

    def build_command(settings: harness.Settings) -> list[str]:
        return [*harness.build_train_command(job["recipe"], workdir, settings), "--log_level=debug"]

    stages = compute_training_stages(record_events(build_command(job["settings"])), workdir)
    resume_command = build_command(job["settings"] | {"steps": 100})
    stages["resume"] = record_events(resume_command, kill_at="ready")["ready"]

    flags = [f"--workdir={workdir}", f"--input={job['input']}"]
    flags += [f"--{name}={value}" for name, value in job["options"].items()]
    if job["input"].endswith(".nii"):
        flags.append(f"--out={workdir}.nii")
    stages["predict"] = harness.run_timed(
        harness.build_crossbeam_command("predict", *flags)
    ).seconds
    if job["format"]:
        flags = [f"--workdir={workdir}", f"--format={job['format']}", f"--out={workdir}.out"]
        stages["export"] = harness.run_timed(
            harness.build_crossbeam_command("export", *flags)
        ).seconds
    return stages


def time_script(module: str, job: Job, workdir: Path) -> Seconds:
    """Times a script that trains, loads, predicts and exports, and a second one that resumes."""
    events = record_events(harness.build_module_command(module, json.dumps(job), workdir))
    stages = compute_training_stages(events, workdir)
    stages["load"] = events["loaded"] - events["finished"]
    stages["predict"] = events["predicted"] - events["loaded"]
    if job["format"]:
        stages["export"] = events["exported"] - events["predicted"]
    longer_job = job | {"settings": job["settings"] | {"steps": 100}}
    resume_command = harness.build_module_command(module, json.dumps(longer_job), workdir)
    stages["resume"] = record_events(resume_command, kill_at="ready")["ready"]
    return stages


def print_row(title: str, stages: Seconds, peer_stages: Seconds) -> None:
    """Prints a Markdown row of each stage's seconds, with its speed relative to the peer's."""
    cells = []
    for stage in STAGES:
        if stage not in stages:
            cells.append("")
            continue
        seconds = stages[stage]
        cell = f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}"
        if stage in peer_stages:
            cell += f" ({round(peer_stages[stage] / seconds, 2):.2g}x)"
        cells.append(cell)
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def benchmark_case(name: str, size: str, scratch: Path, include_python: bool) -> None:
    os.environ["CROSSBEAM_CACHE"] = f"{scratch}/cache"
    job = stage_jobs.create_job(name, size == "large", scratch)
    peer_stages: Seconds = {}
    peer_commands: Seconds = {}
    if name != "synthesis":
        peer_stages = time_script("peers.torch_stages", job, scratch / "peer")
        # A separate command must also start and load the model.
        overhead = peer_stages["start-up"] + peer_stages["load"]
        peer_commands = {stage: peer_stages[stage] + overhead for stage in ("predict", "export")}
    stages = time_command_line(job, scratch / "command")
    print_row(f"`{name}` {size}, command", stages, peer_stages | peer_commands)
    if include_python:
        stages = time_script("python_stages", job, scratch / "python")
        print_row("again, in Python", stages, peer_stages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=stage_jobs.CASES, help="such as lm or lm:large")
    parser.add_argument("--no_python", action="store_true", help="time only the command line")
    args = parser.parse_args()
    print(f"| Seconds (speed over PyTorch's) | {' | '.join(STAGES)} |")
    print("|---" * (1 + len(STAGES)) + "|")
    for case in args.cases:
        name, _, requested_size = case.partition(":")
        sizes = [requested_size] if requested_size else ["small", "large"]
        for size in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                benchmark_case(name, size, Path(scratch), include_python=not args.no_python)


if __name__ == "__main__":
    main()
