"""Injects the same faults into crossbeam and transformers' Trainer, and reports each outcome."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Protocol

from benchmarks import harness, synthetic_data

STEPS = 60
CHECKPOINT_EVERY = 20
LAYERS = 2
WIDTH = 256
BATCH_SIZE = 4


class System(Protocol):
    """A trainer under test, and the layout of its checkpoints.

    Attributes:
        weights_name: The file or directory of a checkpoint that holds the weights.
        optimizer_name: The one that holds the optimizer state.
        commit_marker: The file that is written last.
        checkpoint_template: A checkpoint's directory, with a field for the step.
        partial_save_glob: Matches files while the checkpoint of step 40 is being written.
    """

    weights_name: str
    optimizer_name: str
    commit_marker: str
    checkpoint_template: str
    partial_save_glob: str

    def build_command(self, workdir: Path, text: Path, batch_size: int) -> list[str]: ...

    def read_digest(self, workdir: Path, stdout: str) -> str: ...


class Crossbeam:
    weights_name = "weights"
    optimizer_name = "training"
    commit_marker = "record.json"
    checkpoint_template = "checkpoints/{}"
    partial_save_glob = "checkpoints/40.*tmp*/*/*"

    def build_command(self, workdir: Path, text: Path, batch_size: int) -> list[str]:
        settings = {
            "steps": STEPS,
            "checkpoint.every": CHECKPOINT_EVERY,
            "batch_size": batch_size,
            "microbatches": 1,
            "model.layers": LAYERS,
            "model.width": WIDTH,
            "model.heads": 4,
            "model.dropout": 0.1,
            "model.vocab_size": 256,
            "data.seq_len": 32,
            "data.tokenizer": "bytes",
            "data.train": text,
            "data.holdout": 0,
        }
        return harness.build_train_command("gpt2_small", workdir, settings)

    def read_digest(self, workdir: Path, stdout: str) -> str:
        return harness.inspect_run(workdir)["state_digest"]


class Trainer:
    weights_name = "model.safetensors"
    optimizer_name = "optimizer.pt"
    commit_marker = "trainer_state.json"
    checkpoint_template = "checkpoint-{}"
    partial_save_glob = "checkpoint-40/*"

    def build_command(self, workdir: Path, text: Path, batch_size: int) -> list[str]:
        options = {
            "steps": STEPS,
            "every": CHECKPOINT_EVERY,
            "batch": batch_size,
            "layers": LAYERS,
            "width": WIDTH,
            "vocab": 256,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        return harness.build_module_command("peers.hf_trainer", workdir, text, *flags)

    def read_digest(self, workdir: Path, stdout: str) -> str:
        return json.loads(stdout.splitlines()[-1])["digest"]


class FaultSuite:
    """Trains a reference run of one system, and compares each faulted run's result with it."""

    def __init__(self, system: System, scratch: Path) -> None:
        self._system = system
        self._scratch = scratch
        self._text = synthetic_data.write_text(scratch / "text.txt", 20_000)
        reference = scratch / "reference"
        result = harness.run_timed(system.build_command(reference, self._text, BATCH_SIZE))
        self._expected_digest = system.read_digest(reference, result.last_line)
        # A run that was killed after its checkpoint at step 40. Several faults start from a copy.
        self._killed_run, process = self._start_until_saved("killed", 40)
        process.kill()
        process.wait()

    def run_signal_faults(self) -> None:
        self._report_resume("SIGKILL between saves", self._copy_killed_run("between")[0])

        workdir, process = self._start("inside")
        harness.wait_until(lambda: list(workdir.glob(self._system.partial_save_glob)), process)
        process.kill()
        process.wait()
        self._report_resume("SIGKILL inside a save", workdir)

        workdir, process = self._start_until_saved("term", 20)
        process.terminate()
        self._report_resume(f"SIGTERM (exit {process.wait()})", workdir)

    def run_corruption_faults(self) -> None:
        workdir, checkpoint = self._copy_killed_run("flip")
        path = find_largest_file(checkpoint / self._system.weights_name)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 64
        path.write_bytes(content)
        self._report_resume("a flipped bit", workdir)

        workdir, checkpoint = self._copy_killed_run("truncate")
        os.truncate(find_largest_file(checkpoint / self._system.weights_name), 1000)
        self._report_resume("a truncated file", workdir)

        workdir, checkpoint = self._copy_killed_run("delete")
        find_largest_file(checkpoint / self._system.optimizer_name).unlink()
        self._report_resume("a missing optimizer file", workdir)

    def run_user_errors(self) -> None:
        other_text = synthetic_data.write_text(self._scratch / "other.txt", 10_000)
        self._report_resume("changed data", self._copy_killed_run("data")[0], other_text)
        self._report_resume("a changed batch size", self._copy_killed_run("batch")[0], batch_size=2)

        workdir, process = self._start_until_saved("two", 20)
        process.send_signal(signal.SIGSTOP)  # Keeps the first writer from finishing.
        self._report_resume("a second writer", workdir)
        process.kill()

    def _start(self, name: str) -> tuple[Path, subprocess.Popen[bytes]]:
        workdir = self._scratch / name
        command = self._system.build_command(workdir, self._text, BATCH_SIZE)
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        return workdir, process

    def _start_until_saved(self, name: str, step: int) -> tuple[Path, subprocess.Popen[bytes]]:
        workdir, process = self._start(name)
        checkpoint = workdir / self._system.checkpoint_template.format(step)
        harness.wait_until((checkpoint / self._system.commit_marker).exists, process)
        return workdir, process

    def _copy_killed_run(self, name: str) -> tuple[Path, Path]:
        """Returns the copy's directory, and that of its newest checkpoint."""
        workdir = shutil.copytree(self._killed_run, self._scratch / name)
        return workdir, workdir / self._system.checkpoint_template.format(40)

    def _report_resume(
        self, fault: str, workdir: Path, text: Path | None = None, batch_size: int = BATCH_SIZE
    ) -> None:
        command = self._system.build_command(workdir, text or self._text, batch_size)
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            outcome = f"exit {process.returncode}: {process.stderr.splitlines()[-1][:150]}"
        elif self._system.read_digest(workdir, process.stdout) == self._expected_digest:
            outcome = "same weights"
        else:
            outcome = "OTHER WEIGHTS"
        print(f"{type(self._system).__name__}, {fault}: {outcome}", flush=True)


def find_largest_file(path: Path) -> Path:
    """Returns `path` if it is a file, and otherwise the largest file under it."""
    files = [file for file in [path, *path.rglob("*")] if file.is_file()]
    return max(files, key=lambda file: file.stat().st_size)


def main() -> None:
    for system in Crossbeam(), Trainer():
        with tempfile.TemporaryDirectory() as scratch:
            suite = FaultSuite(system, Path(scratch))
            suite.run_signal_faults()
            suite.run_corruption_faults()
            suite.run_user_errors()


if __name__ == "__main__":
    main()
