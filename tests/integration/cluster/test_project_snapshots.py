"""Jobs run from the snapshot of the user's project."""

import json
import shutil
import types
import zipfile

import psutil
import pytest
from support.processes import finish_process, run_command, start_command
from support.runs import read_training_result, wait_for_step
from support.sample_project import INCLUDED_FILES, write_project

CONFIG_FLAG = "--config=configs/exp.py"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A finished sweep whose project was deleted at the start, and whose second unit was killed."""
    directory = tmp_path_factory.mktemp("deleted_project")
    root = write_project(directory / "lab")
    workdir = directory / "runs"
    direct_workdir = directory / "direct"
    run_command("train", CONFIG_FLAG, f"--workdir={direct_workdir}", "--config.seed=1", cwd=root)
    args = ["launch", CONFIG_FLAG, f"--workdir={workdir}", "--sweep=seed=0,1", "--parallel=1"]
    launcher = start_command(*args, cwd=root)
    first_message = launcher.stderr.readline()
    assert first_message.startswith("Packed")
    shutil.rmtree(root)
    wait_for_step(workdir / "seed=0", 0, launcher)
    log_follower = start_command("logs", f"--workdir={workdir}/seed=1")
    wait_for_step(workdir / "seed=1", 25, launcher)
    supervisor = psutil.Process(launcher.pid).children()[0]
    supervisor.children()[0].kill()
    finish_process(launcher)
    followed_log, _ = finish_process(log_follower)
    return types.SimpleNamespace(
        root=root,
        workdir=workdir,
        direct_workdir=direct_workdir,
        args=args,
        first_message=first_message,
        followed_log=followed_log,
    )


def test_launch_reports_packed_files_and_excluded_secrets(sweep):
    assert "Packed 7 file(s)" in sweep.first_message
    assert ".env" in sweep.first_message


def test_archive_contains_exactly_the_included_files(sweep):
    (archive_path,) = sweep.workdir.glob(".projects/*.zip")
    assert set(zipfile.ZipFile(archive_path).namelist()) == set(INCLUDED_FILES)


def test_unit_restarted_from_snapshot_matches_direct_run(sweep):
    expected = read_training_result(sweep.direct_workdir)
    assert read_training_result(sweep.workdir / "seed=1") == expected


def test_logs_follows_a_queued_unit_through_a_restart_to_its_end(sweep):
    assert "Resuming" in sweep.followed_log
    assert sweep.followed_log.endswith("crossbeam: finished\n")


def test_relaunch_with_changed_code_requires_allow_change(sweep):
    task_path = write_project(sweep.root) / "src/lab/task.py"
    task_path.write_text(task_path.read_text().replace("** 2", "** 4"))
    _, stderr = run_command(*sweep.args, cwd=sweep.root, status=2)
    assert "--allow_change=code" in stderr


@pytest.mark.slow
def test_project_data_is_read_from_snapshot_and_ignored_data_from_its_origin(tmp_path, text):
    root = write_project(tmp_path / "lab")
    (root / "configs/lm.py").write_text(
        "from support.tiny_configs import make_tiny_config\n"
        "def get_config(): return make_tiny_config('data/a.txt')"
    )
    shutil.copy(text, root / "data/a.txt")
    (root / "scratch/b.txt").write_text("other words " * 20)
    flags = ["--config=configs/lm.py", "--workdir=runs/a", "--config.data.eval=scratch/b.txt"]
    run_command("launch", *flags, cwd=root)
    data_settings = json.loads((root / "runs/a/config.json").read_text())["data"]
    assert data_settings["train"].startswith(f"{root}/runs/a/.projects/")
    assert data_settings["eval"] == f"{root}/scratch/b.txt"
