"""The supervisor as a process of its own, as a scheduler starts it."""

import os
import subprocess
import sys

import pytest
from support import ROOT
from support.runs import read_metrics
from support.tiny_configs import build_toy_train_args

from crossbeam.cluster.job import Job

FAILS_ONCE_SOURCE = """
import jax, os

class FailsOnceWorkload(OnPolicyWorkload):
    '''Raises an NCCL error after the first checkpoint, if the file `inject_error` exists.'''
    def prepare(self, model, examples):
        if os.path.exists("inject_error") and os.path.exists("run/saved.json"):
            os.remove("inject_error")
            raise jax.errors.JaxRuntimeError(
                "INTERNAL: nccl_communicator.cc:216: NCCL operation ncclGroupEnd() failed: "
                "remote process exited or there was a network error"
            )
        return examples
"""
IMPORT_SCRIPT = """
import sys
import crossbeam.cluster.supervisor
from crossbeam.cluster.backends import registry

for name in registry.BACKEND_NAMES:
    registry.load_backend_class(name)
print({"jax", "xmanager", "psutil", "google.auth", "google.cloud.aiplatform_v1"} & set(sys.modules))
"""


def test_supervisor_and_backends_import_no_jax_xmanager_or_cloud_client():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True) == "set()\n"


@pytest.mark.slow
def test_supervisor_restarts_training_after_nccl_error(tmp_path):
    build_toy_train_args(tmp_path, "FailsOnceWorkload", FAILS_ONCE_SOURCE)  # Writes recipe.py.
    (tmp_path / "inject_error").touch()
    job = Job(
        launch_id="1",
        backend="vertex",
        workdir=str(tmp_path / "run"),
        config=str(tmp_path / "recipe.py"),
        flags=["--config.checkpoint.every=2"],
    )
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    result = subprocess.run(
        [sys.executable, "-m", "crossbeam.cluster.supervisor", job.to_json()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path, "JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert "NCCL operation" in result.stderr
    assert "Resuming" in result.stderr
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == list(range(1, 11))
