"""The `crossbeam` command as a process: its output, its exit status and its signal handling."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from support.processes import finish_process, run_command, start_command, wait_until
from support.runs import read_metrics
from support.tiny_configs import build_train_args, make_tiny_config

import crossbeam


# CI also runs the tests with `flagfile` in their names on the oldest supported Python and JAX.
@pytest.fixture(scope="module")
def flagfile_workdir(tmp_path_factory, text):
    """A run that was trained from a flagfile, with a relative data path and a space in its name."""
    directory = tmp_path_factory.mktemp("cli")
    workdir = directory / "my run"
    _, *flags = build_train_args(workdir, text.name, steps=300)
    (directory / "flags").write_text("\n".join(reversed(flags)))
    run_command("train", f"--flagfile={directory}/flags", cwd=text.parent)
    return workdir


def test_train_from_flagfile_reduces_loss(flagfile_workdir):
    first_row, *_, last_row = read_metrics(flagfile_workdir)
    assert last_row["eval/loss"] < 1.5 < first_row["train/loss"]


def test_train_from_flagfile_logs_optimizer_and_performance_metrics(flagfile_workdir):
    expected = {
        "train/lr",
        "train/grad_norm",
        "perf/step_s",
        "perf/data_wait_s",
        "perf/tokens_per_s",
    }
    assert expected < set(read_metrics(flagfile_workdir)[-1])


def test_eval_reproduces_logged_metrics_of_flagfile_run(flagfile_workdir):
    stdout, _ = run_command("eval", "--workdir", flagfile_workdir, "--json")
    last_row = read_metrics(flagfile_workdir)[-1]
    names = ("step", "eval/loss", "eval/bits_per_byte", "eval/examples")
    assert json.loads(stdout) == {name: last_row[name] for name in names}


def test_eval_reports_tokens_that_flagfile_run_trained_on(flagfile_workdir, text):
    flags = ["--workdir", flagfile_workdir, "--config.data.eval", text, "--step=best"]
    stdout, _ = run_command("eval", *flags)
    metrics = dict(line.split() for line in stdout.splitlines())
    assert metrics["eval/examples"] == "375"
    assert metrics["eval/trained_tokens"] == "5700"


def test_predict_continues_prompt_with_flagfile_run(flagfile_workdir):
    flags = [f"--workdir={flagfile_workdir}", "--input=the qu", "--temperature=0"]
    stdout, _ = run_command("predict", *flags)
    assert stdout.startswith("the quick ")


def test_inspect_reports_progress_of_flagfile_run(flagfile_workdir):
    stdout, _ = run_command("inspect", f"--workdir={flagfile_workdir}", "--json")
    summary = json.loads(stdout)
    assert (summary["step"], summary["examples_consumed"], summary["finished"]) == (300, 2400, True)


def test_train_shows_progress_bar_on_terminal(tmp_path, text):
    reader_fd, terminal_fd = pty.openpty()
    env = os.environ | {"TERM": "xterm", "JAX_NUM_CPU_DEVICES": "1"}
    argv = [sys.executable, "-m", "crossbeam", *build_train_args(tmp_path, text, steps=60)]
    output = b""
    with subprocess.Popen(argv, stderr=terminal_fd, env=env):
        while b"Finished" not in output:
            output += os.read(reader_fd, 4096)
    assert "━".encode() in output
    assert b"60/60" in output


def test_help_does_not_import_jax():
    stdout, import_log = run_command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert stdout.startswith("usage: crossbeam")
    assert " jax" not in import_log


def test_input_error_prints_one_line_and_exits_2(tmp_path):
    stdout, stderr = run_command(*build_train_args(tmp_path / "run", "absent.txt"), status=2)
    assert stdout == ""
    assert stderr == "crossbeam: absent.txt: no such file or directory\n"


def test_unwritable_cache_error_names_the_cache_variable(tmp_path, text):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/tokens").symlink_to("/proc/self")  # Not even root can create files there.
    env = {"CROSSBEAM_CACHE": str(tmp_path / "cache")}
    _, stderr = run_command(*build_train_args(tmp_path / "run", text), env=env, status=2)
    assert "set CROSSBEAM_CACHE" in stderr


def test_sigterm_during_export_exits_75_and_leaves_no_files(tmp_path, text, default_xla_flags):
    crossbeam.train(make_tiny_config(text, steps=0, model__layers=24), tmp_path / "run")
    flags = [f"--workdir={tmp_path}/run", "--format=stablehlo", f"--out={tmp_path}/model"]
    process = start_command("export", *flags, env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    wait_until(
        lambda: any(file.stat().st_size for file in tmp_path.glob(".export-*/model")), process
    )
    time.sleep(0.4)  # The export is now compiling the program that verifies it.
    process.send_signal(signal.SIGTERM)
    _, stderr = finish_process(process, 75)
    assert stderr == "crossbeam: interrupted\n"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
