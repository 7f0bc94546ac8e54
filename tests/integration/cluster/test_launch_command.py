"""The `crossbeam launch` process and the scripts that it generates, without a scheduler."""

import json
import shlex
import subprocess
import sys

import pytest
from support.launches import build_launch_args, plan_launch
from support.processes import run_command


def test_launcher_imports_neither_grain_nor_orbax():
    script = "import sys, crossbeam.cluster.launcher; print({'grain', 'orbax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_dry_run_keeps_jax_on_the_cpu_and_does_not_import_grain(tmp_path, text, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    args = ["launch", "--config=lm_tiny", f"--config.data.train={text}", f"--workdir={tmp_path}"]
    script = (
        f"from crossbeam import cli; cli.run_command({[*args, '--dry_run']!r})\n"
        "import jax, sys; print(jax.config.jax_platforms, 'grain' in sys.modules)"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert stdout.splitlines()[-1] == "cpu False"


@pytest.mark.parametrize(("backend", "tool"), [("slurm", "sbatch"), ("kubernetes", "kubectl")])
def test_missing_client_is_reported_in_one_line(text, tmp_path, backend, tool):
    args = [*build_launch_args(tmp_path, text), f"--backend={backend}"]
    if backend == "kubernetes":
        args += ["--image=i", f"--volume=c:{tmp_path}"]
    _, stderr = run_command(*args, env={"PATH": ""}, status=2)
    assert stderr.startswith(f"crossbeam: {tool} is not on the PATH; install")
    assert stderr.count("\n") == 1


def test_slurm_script_passes_overrides_through_the_shell_unchanged(text, tmp_path):
    overrides = [
        "--config.data.text=a 'b' \"c\" $(touch x) `y` $HOME\n#z",
        "--config.optimizer.schedule=step",
        "--config.optimizer.milestones=(1, 2)",
        "--config.model.bias=False",
    ]
    (unit,) = plan_launch(tmp_path, text, "--backend=slurm", *overrides)["units"]
    supervisor_command = f"exec {shlex.quote(sys.executable)} -m crossbeam.cluster.supervisor"
    printing_script = unit["job"].replace(supervisor_command, "printf %s")
    job_json = subprocess.check_output(["sh", "-c", printing_script], cwd=tmp_path)
    assert json.loads(job_json)["flags"][-4:] == overrides
    assert b"$" not in job_json
