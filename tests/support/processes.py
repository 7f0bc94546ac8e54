"""Starts real `crossbeam` processes and servers, and waits for them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from support import ROOT


def start_command(*args, devices=1, env=None, prefix=(), **popen_options):
    """Starts `crossbeam *args` on `devices` CPU devices, under the wrapper command `prefix`."""
    base_env = {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT / "tests")}
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "crossbeam", *map(str, args)],
        env=os.environ | base_env | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen_options,
    )


def finish_process(process, status=0, timeout=240):
    """Asserts that `process` exits with `status`, and returns its stdout and stderr."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return stdout, stderr


def run_command(*args, status=0, **options):
    """Runs `crossbeam *args` to completion, and returns its stdout and stderr."""
    return finish_process(start_command(*args, **options), status)


def wait_until(condition, *processes, timeout=120):
    """Polls `condition`. Fails after `timeout` seconds, or if one of `processes` exits first."""
    deadline = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None or condition(), process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_hosts(*args, count=2, args_by_rank=None, env=None, env_by_rank=None, **options):
    """Starts the `count` processes of one multi-host job, and returns them in rank order."""
    job_args = [f"--coordinator=127.0.0.1:{find_free_port()}", f"--num_processes={count}"]
    processes = []
    for rank in range(count):
        rank_args = [*args, *(args_by_rank or {}).get(rank, []), *job_args, f"--process_id={rank}"]
        rank_env = (env or {}) | (env_by_rank or {}).get(rank, {})
        processes.append(start_command(*rank_args, env=rank_env, **options))
    return processes


def finish_hosts(processes, status=0):
    """Asserts that every process exits with `status`, and returns each one's stderr."""
    try:
        return [finish_process(process, status)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()


@contextlib.contextmanager
def manage_servers(log_directory):
    """Yields a function that starts a server from its argv. All servers are killed on exit."""
    processes = []

    def start_server(*argv):
        with open(Path(log_directory, Path(argv[0]).name + ".log"), "w") as log:
            processes.append(subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log))

    try:
        yield start_server
    finally:
        for process in processes:
            process.kill()
            process.wait()


def generate_private_key():
    """Returns a new RSA key in PEM format, for a test server or a fake service account."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
