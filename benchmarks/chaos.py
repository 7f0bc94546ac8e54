"""Injects seeded faults into runs, and checks that each ends bitwise equal to an unfaulted run."""

import argparse
import collections
import contextlib
import json
import math
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness, synthetic_data

CORRUPTIONS = ("flip", "truncate", "delete")
FAULTS = ("kill", "kill_in_save", "kill_in_restore", "term", "freeze", "full_disk", *CORRUPTIONS)
MAX_FAULTS_PER_RUN = 10
CHECKPOINT_EVERY = 20
SETTINGS = {
    "batch_size": 8,
    "data.seq_len": 16,
    "model.width": 32,
    "model.ngrams": 1,
    "model.dropout": 0.1,
    "log_every": 1,
    "eval_every": 100,
    "checkpoint.every": CHECKPOINT_EVERY,
    "hang_timeout": 4,
}


class Job:
    """A training run on `process_count` local processes, which can be started repeatedly."""

    def __init__(self, workdir: Path, text: Path, process_count: int, steps: int) -> None:
        self.workdir = workdir
        self.process_count = process_count
        self.processes: list[subprocess.Popen[str]] = []
        settings = SETTINGS | {"data.train": text, "steps": steps}
        self._command = harness.build_train_command("lm_tiny", workdir, settings)

    def start(self) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
        command = [*self._command, coordinator, f"--num_processes={self.process_count}"]
        self.processes = [
            subprocess.Popen(
                [*command, f"--process_id={rank}"],
                stderr=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                text=True,
            )
            for rank in range(self.process_count)
        ]

    def wait_for_exit(
        self, *allowed_statuses: int, frozen: subprocess.Popen[str] | None = None
    ) -> None:
        """Requires every process but `frozen` to exit within two minutes, then kills the rest."""
        try:
            for process in self.processes:
                if process is frozen:
                    continue
                _, stderr = process.communicate(timeout=120)
                if process.returncode not in allowed_statuses:
                    status = f"exit status {process.returncode}, not one of {allowed_statuses}"
                    sys.exit(f"{status}:\n{stderr[-3000:]}")
        finally:
            for process in self.processes:
                process.kill()
                process.wait()

    def list_checkpoints(self) -> list[Path]:
        """Returns the directories of the complete checkpoints, oldest first."""
        records = self.workdir.glob("checkpoints/*/record.json")
        return sorted((record.parent for record in records), key=lambda path: int(path.name))

    def count_logged_steps(self) -> int:
        return len(harness.read_metrics(self.workdir))


def inject_fault(job: Job, fault: str, rng: random.Random) -> None:
    """Starts `job`, and ends it with `fault` in a random process at a random step."""
    target_step = max(job.count_logged_steps(), 3 * CHECKPOINT_EVERY) + rng.randint(1, 40)
    log_path = job.workdir / "logs/rank_0.log"
    job.start()
    target = rng.choice(job.processes)
    if fault == "kill_in_restore" and job.list_checkpoints():
        checkpoints = job.workdir / "checkpoints"
        harness.wait_until(lambda: _has_open_file(job.processes[0], checkpoints), target)
    else:
        harness.wait_until(
            lambda: log_path.exists() and job.count_logged_steps() >= target_step, target
        )
    if fault == "kill_in_save":
        harness.wait_until(lambda: list(job.workdir.glob("checkpoints/*tmp*")), target)
    time.sleep(rng.uniform(0, 0.02))

    if fault == "term":
        target.terminate()
        job.wait_for_exit(75)
    elif fault == "freeze":
        target.send_signal(signal.SIGSTOP)
        job.wait_for_exit(75, frozen=target)
    elif fault == "full_disk":
        # No file can grow from now on, as on a full disk. The tests fill a real one.
        resource.prlimit(target.pid, resource.RLIMIT_FSIZE, (1, 1))
        job.wait_for_exit(1, 75)
    else:
        target.kill()
        job.wait_for_exit(-signal.SIGKILL, 75)
    if fault in CORRUPTIONS:
        corrupt_newest_checkpoint(job, fault, rng)


def corrupt_newest_checkpoint(job: Job, corruption: str, rng: random.Random) -> None:
    *older, newest = job.list_checkpoints()
    assert older, "the resume needs an intact checkpoint to fall back to"
    paths = [path for path in newest.rglob("*") if path.is_file() and path.stat().st_size]
    path = rng.choice(sorted(paths))
    content = bytearray(path.read_bytes())
    offset = rng.randrange(len(content))
    content[offset] ^= 1 << rng.randrange(8)
    if corruption == "delete":
        path.unlink()
    else:
        path.write_bytes(content[:offset] if corruption == "truncate" else content)


def _has_open_file(process: subprocess.Popen[str], directory: Path) -> bool:
    with contextlib.suppress(OSError):
        links = Path(f"/proc/{process.pid}/fd").iterdir()
        return any(os.readlink(link).startswith(str(directory)) for link in links)
    return False


def train_with_faults(
    job: Job, fault_count: int, fault_counts: collections.Counter[str], rng: random.Random
) -> object:
    """Injects `fault_count` faults, finishes the run, and returns its digest and metrics."""
    # Only another host can detect a frozen process.
    applicable = [fault for fault in FAULTS if job.process_count > 1 or fault != "freeze"]
    for _ in range(fault_count):
        # Taking the least frequent so far makes a short benchmark cover the most kinds.
        fault = min(rng.sample(applicable, len(applicable)), key=fault_counts.__getitem__)
        print(job.workdir.name, fault, file=sys.stderr, flush=True)
        inject_fault(job, fault, rng)
        fault_counts[fault] += 1
    job.start()
    job.wait_for_exit(0)
    return harness.read_training_result(job.workdir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    faults_per_run = min(MAX_FAULTS_PER_RUN, math.ceil(args.faults / 2))
    run_count = math.ceil(args.faults / faults_per_run)
    steps = 100 + 50 * faults_per_run
    fault_counts = collections.Counter[str]()
    expected_by_process_count = {}
    mismatch_count = 0
    with tempfile.TemporaryDirectory() as scratch:
        text = synthetic_data.write_text(Path(scratch, "text.txt"), 20_000)
        for index in range(run_count):
            process_count = 1 + index % 2
            if process_count not in expected_by_process_count:
                job = Job(Path(scratch, f"reference{process_count}"), text, process_count, steps)
                expected_by_process_count[process_count] = train_with_faults(
                    job, 0, fault_counts, rng
                )
            job = Job(Path(scratch, f"run{index}"), text, process_count, steps)
            fault_count = min(faults_per_run, args.faults - index * faults_per_run)
            actual = train_with_faults(job, fault_count, fault_counts, rng)
            if actual != expected_by_process_count[process_count]:
                mismatch_count += 1
    print(
        json.dumps({"faults": fault_counts, "runs": run_count, "runs_that_differ": mismatch_count})
    )
    sys.exit(1 if mismatch_count else 0)


if __name__ == "__main__":
    main()
