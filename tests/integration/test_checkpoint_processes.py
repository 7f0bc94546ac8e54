"""Checkpoints of real `crossbeam train` processes that are killed, run out of disk or compete."""

import json
import os
import signal
import subprocess

import pytest
from support.corruption import find_largest_data_file, flip_bit
from support.processes import finish_process, run_command, start_command, wait_until
from support.runs import read_metrics, read_training_result
from support.tiny_configs import build_toy_train_args, build_train_args
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam.analysis import inspection

# Each step saves a checkpoint of CHECKPOINT_BYTES, which takes long enough to interrupt.
LARGE_CHECKPOINTS = {"model__width": 256, "model__layers": 4, "checkpoint__every": 1}
CHECKPOINT_BYTES = 39e6


def test_inspect_reports_flipped_bit_in_large_array(tmp_path, text):
    run_command(*build_train_args(tmp_path, text, **LARGE_CHECKPOINTS, steps=4, checkpoint__keep=2))
    flip_bit(find_largest_data_file(tmp_path / "checkpoints/3/training"), bit=2)
    stdout, _ = run_command("inspect", f"--workdir={tmp_path}", "--verify", "--json", status=1)
    ((step, message),) = json.loads(stdout)["damaged"].items()
    assert step == "3"
    assert message.startswith("optimizer/")
    assert message.endswith("fails its checksum")


def test_resume_after_sigkill_during_save_matches_uninterrupted_run(tmp_path, text):
    run_command(*build_train_args(tmp_path / "reference", text, **LARGE_CHECKPOINTS, steps=4))
    workdir = tmp_path / "killed"
    args = build_train_args(workdir, text, **LARGE_CHECKPOINTS, steps=4)
    for step in 1, 3:
        process = start_command(*args)
        partial_files = f"checkpoints/{step}.*tmp*/*/*"
        wait_until(lambda pattern=partial_files: list(workdir.glob(pattern)), process)
        process.kill()
        finish_process(process, -signal.SIGKILL)
    run_command(*args)
    assert read_training_result(workdir) == read_training_result(tmp_path / "reference")
    # The process waited for its last save, and removed the killed saves' directories.
    assert sorted(os.listdir(workdir / "checkpoints")) == ["2", "3", "4"]


def test_full_disk_fails_run_and_leaves_earlier_checkpoints_intact(tmp_path, text):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small file system")
    (tmp_path / "disk").mkdir()
    # 100 MB is enough for two checkpoints. The mount ends with the shell, so the run is copied out.
    script = (
        'mount -t tmpfs -o size=100m none disk && "$@"; status=$?; cp -r disk/run .; exit $status'
    )
    args = build_train_args("disk/run", text, **LARGE_CHECKPOINTS, steps=4)
    prefix = [*unshare, "sh", "-c", script, "sh"]
    _, stderr = run_command(*args, prefix=prefix, cwd=tmp_path, status=1)
    assert "checkpoint 3 was not saved" in stderr
    assert "No space left" in stderr.splitlines()[-1]
    assert inspection.describe_run(tmp_path / "run")["checkpoints"] == [1, 2]
    assert inspection.verify_run(tmp_path / "run") == {}


@pytest.mark.slow
def test_saving_does_not_leak_host_memory(tmp_path, text):
    run_command(*build_train_args(tmp_path, text, **LARGE_CHECKPOINTS, steps=60))
    memory_bytes = [row["perf/host_memory_bytes"] for row in read_metrics(tmp_path)]
    # A leak would add the size of at least 25 checkpoints.
    assert max(memory_bytes[35:]) - max(memory_bytes[:20]) < 2 * CHECKPOINT_BYTES


class TestWriterThatPrunesEveryStep:
    @pytest.fixture(scope="class")
    @classmethod
    def live_run(cls, tmp_path_factory):
        """The directory and the arguments of a run that trains until these tests end."""
        directory = tmp_path_factory.mktemp("pruning")
        args = build_toy_train_args(
            directory, steps=10**7, checkpoint__every=1, checkpoint__keep=1, eval_every=0
        )
        process = start_command(*args)
        try:
            wait_until((directory / "run/saved.json").exists, process)
            yield directory / "run", args
        finally:
            process.terminate()
        finish_process(process, 75)

    def test_second_writer_is_rejected(self, live_run):
        _, args = live_run
        _, stderr = run_command(*args, status=2)
        assert "another process is training" in stderr

    def test_reader_loads_increasing_steps(self, live_run):
        workdir, _ = live_run
        steps = [crossbeam.load(workdir, config=make_toy_config()).step for _ in range(10)]
        assert steps == sorted(steps)
        assert steps[0] < steps[-1]


class TestWriterThatSavesOnTimer:
    @pytest.fixture(scope="class")
    @classmethod
    def live_run(cls, tmp_path_factory):
        """The directory and the process of a run that trains until these tests end."""
        directory = tmp_path_factory.mktemp("timer")
        args = build_toy_train_args(directory, steps=10**7, checkpoint__minutes=0.005, eval_every=0)
        process = start_command(*args)
        try:
            yield directory / "run", process
        finally:
            process.kill()

    @staticmethod
    def wait_for_two_checkpoints(workdir, process):
        wait_until(lambda: len(list(workdir.glob("checkpoints/*/record.json"))) > 1, process)

    def test_checkpoint_minutes_triggers_saves(self, live_run):
        self.wait_for_two_checkpoints(*live_run)

    def test_single_host_run_opens_no_socket(self, live_run):
        import psutil

        workdir, process = live_run
        self.wait_for_two_checkpoints(workdir, process)
        assert psutil.Process(process.pid).net_connections("inet") == []
