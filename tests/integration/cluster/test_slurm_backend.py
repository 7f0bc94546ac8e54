"""Launches against Debian's Slurm, on one node that claims to have two H100s."""

import os
import shutil
import subprocess

import pytest
from support.launches import build_toy_launch_args, get_unit_states
from support.processes import (
    finish_hosts,
    finish_process,
    manage_servers,
    run_command,
    start_command,
    start_hosts,
    wait_until,
)
from support.runs import read_training_result, wait_for_step
from support.sample_project import write_project
from support.tiny_configs import build_toy_train_args

from crossbeam.cluster.unit_status import describe_units

pytestmark = [pytest.mark.isolated, pytest.mark.usefixtures("slurm_cluster")]

WORKLOAD_SOURCE = """
import time

class SlowWorkload(AugmentedWorkload):
    '''Steps slowly enough that a test can send a signal during training.'''
    def transform(self, example, rng, training):
        if training:
            time.sleep(0.01)
        return super().transform(example, rng, training)
"""
SLURM_CONF_TEMPLATE = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={directory}/munge,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=52 RealMemory=479232 Gres=gpu:h100:2
PartitionName=main Nodes=localhost Default=YES State=UP
"""
# The node has 52 CPUs, so only one job with this flag runs at a time.
ONE_JOB_AT_A_TIME = "--cpu_per_accelerator=40"


def run_slurm_tool(*argv):
    return subprocess.run(argv, capture_output=True, text=True).stdout


@pytest.fixture
def slurm_cluster(tmp_path_factory, monkeypatch):
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    directory = tmp_path_factory.mktemp("slurm")
    (directory / "key").write_bytes(os.urandom(64))
    (directory / "gres.conf").write_text(
        "Name=gpu Type=h100 File=/dev/null\nName=gpu Type=h100 File=/dev/zero\n"
    )
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "slurm.conf").write_text(SLURM_CONF_TEMPLATE.format(directory=directory))
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    file_flags = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed")]
    with manage_servers(directory) as start_server:
        start_server(
            "munged", "--foreground", "--force", f"--socket={directory}/munge", *file_flags
        )
        wait_until((directory / "munge").exists)
        start_server("slurmctld", "-D")
        start_server("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: "idle" in run_slurm_tool("sinfo", "-h"), timeout=30)
        yield
        run_slurm_tool("scancel", "--user=root")


def test_two_task_job_is_requeued_after_sigterm_and_matches_direct_run(tmp_path):
    directory = tmp_path / "100% spaced"  # Both characters need escaping in an #SBATCH line.
    directory.mkdir()
    settings = {"steps": 150, "precision": "float32"}
    args = build_toy_launch_args(directory, "SlowWorkload", WORKLOAD_SOURCE, **settings)
    launcher = start_command(
        *args, "--backend=slurm", "--accelerator=h100:2", "--hours=2", "--wait"
    )
    wait_for_step(directory / "run", 5, launcher)
    job_description = run_slurm_tool("scontrol", "show", "job", "1")
    assert "NumCPUs=48 NumTasks=2" in job_description
    assert "MemPerTres=gres:gpu:204800" in job_description
    assert "TimeLimit=02:00:00" in job_description

    run_slurm_tool("scancel", "--signal=TERM", "1")  # As sbatch's --signal does before the limit.
    finish_process(launcher)
    assert "Restarts=1" in run_slurm_tool("scontrol", "show", "job", "1")
    assert "Resuming" in (directory / "run/logs/job.log").read_text()

    finish_hosts(start_hosts(*build_toy_train_args(tmp_path, "AugmentedWorkload", **settings)))
    assert read_training_result(directory / "run") == read_training_result(tmp_path / "run")


def test_stop_ends_running_and_queued_jobs_without_requeue(tmp_path):
    args = build_toy_launch_args(tmp_path, "SlowWorkload", WORKLOAD_SOURCE, steps=10**6)
    args += ["--backend=slurm", "--sweep=seed=0,1", ONE_JOB_AT_A_TIME]
    run_command(*args)
    wait_for_step(tmp_path / "run/seed=0", 3)
    assert get_unit_states(tmp_path / "run") == ["running", "queued"]
    _, stderr = run_command(*args)
    assert stderr.count("so not resubmitted") == 2

    run_command("stop", f"--workdir={tmp_path}/run")
    wait_until(lambda: not run_slurm_tool("squeue", "-h"), timeout=20)
    assert get_unit_states(tmp_path / "run") == ["stopped", "stopped"]
    assert describe_units(tmp_path / "run")[0]["step"] >= 3


def test_killed_job_resumes_from_snapshot_of_deleted_project(tmp_path):
    root = write_project(tmp_path / "lab")
    workdir = tmp_path / "runs"
    config_flag = "--config=configs/exp.py"
    run_command("train", config_flag, f"--workdir={tmp_path}/direct", "--config.seed=1", cwd=root)
    flags = ["--sweep=seed=0,1", "--backend=slurm", ONE_JOB_AT_A_TIME]
    run_command("launch", config_flag, f"--workdir={workdir}", *flags, cwd=root)
    shutil.rmtree(root)
    wait_until(lambda: describe_units(workdir)[1]["reason"] == "Slurm says Resources")
    wait_for_step(workdir / "seed=1", 25)
    run_slurm_tool("scancel", "--signal=KILL", "2.0")
    log, _ = run_command("logs", f"--workdir={workdir}/seed=1")
    assert "Resuming" in log
    assert read_training_result(workdir / "seed=1") == read_training_result(tmp_path / "direct")
