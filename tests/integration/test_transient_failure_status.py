"""A process that fails for a transient reason exits with status 75, which requests a restart."""

import errno
import os
import socket
import subprocess
import sys

import jax
import pytest
from support import ROOT
from support.processes import find_free_port, run_command
from support.tiny_configs import build_toy_train_args

import crossbeam
from crossbeam.runtime import distributed_init


def test_missing_gpu_exits_75_instead_of_training_on_the_cpu(tmp_path):
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has an NVIDIA driver")
    (tmp_path / "jax_plugins").mkdir()  # This simulates an installed CUDA plugin.
    search_path = os.pathsep.join(map(str, [ROOT, ROOT / "tests", tmp_path]))
    env = {"JAX_PLATFORMS": "cuda,cpu", "PYTHONPATH": search_path}
    _, stderr = run_command(*build_toy_train_args(tmp_path), status=75, env=env)
    assert "the NVIDIA driver shows none" in stderr


def test_storage_outage_while_reading_data_exits_75(tmp_path):
    source = (
        "class UnreachableData(RegressionWorkload):\n"
        "  def train_data(self):\n"
        f"    raise OSError({errno.ESTALE}, 'Stale file handle')"
    )
    _, stderr = run_command(*build_toy_train_args(tmp_path, "UnreachableData", source), status=75)
    assert "Stale file handle" in stderr
    assert "Traceback" not in stderr


RENDEZVOUS_SCRIPT = """
import sys, jax
from crossbeam.runtime import distributed_init
initialize = jax.distributed.initialize
jax.distributed.initialize = lambda **options: initialize(**options | {"initialization_timeout": 1})
distributed_init.initialize_distributed(sys.argv[1], 2, 0)
"""


@pytest.mark.slow
def test_rendezvous_timeout_exits_75():
    argv = [sys.executable, "-c", RENDEZVOUS_SCRIPT, f"127.0.0.1:{find_free_port()}"]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert result.returncode == 75
    assert "rendezvous" in result.stderr


def test_coordinator_port_in_use_raises_stopped(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)  # JAX would crash.
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(crossbeam.Stopped, match="is in use"),
    ):
        distributed_init.initialize_distributed(f"127.0.0.1:{server.getsockname()[1]}", 2, 0)
