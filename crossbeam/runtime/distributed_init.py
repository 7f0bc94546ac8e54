"""Connects this process to the rest of its job, from flags or a scheduler's variables."""

import contextlib
import ctypes
import errno
import importlib.util
import json
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import TypedDict

import jax

from crossbeam.errors import DeviceError, InputError, Stopped
from crossbeam.runtime import jax_internals

RENDEZVOUS_TIMEOUT_S = 1800  # A scheduler may take this long to replace a preempted host.
# Vertex's later worker pools hold reduction servers and evaluators.
VERTEX_TRAINING_POOLS = ("workerpool0", "workerpool1")


class ClusterArguments(TypedDict, total=False):
    """Arguments of `jax.distributed.initialize`. JAX detects those that are absent."""

    coordinator_address: str
    coordinator_bind_address: str | None
    num_processes: int
    process_id: int
    local_device_ids: list[int] | None
    cluster_detection_method: str


def initialize_distributed(
    coordinator: str | None = None, process_count: int | None = None, rank: int | None = None
) -> None:
    """Connects to the job's other processes, unless there are none or JAX is already connected.

    The arguments are `--coordinator`, `--num_processes` and `--process_id`. If all are None, the
    job is detected from the environment. A failed rendezvous ends the process with status 75.

    Raises:
        InputError: Only some of the arguments are given, or they are invalid.
        Stopped: The coordinator's port is in use.
    """
    if process_count == 1 or jax.distributed.is_initialized():
        return
    arguments: ClusterArguments | None
    if coordinator is not None and process_count is not None and rank is not None:
        arguments = _create_explicit_arguments(coordinator, process_count, rank)
    elif coordinator is None and process_count is None and rank is None:
        arguments = detect_cluster(os.environ)
    else:
        raise InputError("give --coordinator, --num_processes and --process_id together")
    if arguments is None:
        return
    # The training loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    if arguments.get("process_id") == 0:
        _validate_port_is_free(
            arguments["coordinator_address"], arguments["coordinator_bind_address"]
        )
    with _exit_on_abort():
        jax.distributed.initialize(**arguments, initialization_timeout=RENDEZVOUS_TIMEOUT_S)


def detect_cluster(env: Mapping[str, str]) -> ClusterArguments | None:
    """Returns the arguments for a Slurm, Vertex, TPU or Kubernetes job, or None for one process.

    Raises:
        InputError: `CLUSTER_SPEC` is malformed, or an Indexed Job lacks the kubernetes package.
    """
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return {"cluster_detection_method": "slurm", "local_device_ids": _get_slurm_gpu_ids(env)}
    if "CLUSTER_SPEC" in env:
        vertex_arguments = _parse_vertex_cluster_spec(env["CLUSTER_SPEC"])
        if vertex_arguments is not None:
            return vertex_arguments
    if is_tpu_pod(env):
        return {}
    if "JOB_COMPLETION_INDEX" in env and "KUBERNETES_SERVICE_HOST" in env:
        if importlib.util.find_spec("kubernetes") is None:
            raise InputError(
                "to find the other pods of this Indexed Job, pip install kubernetes, or give "
                "--coordinator, --num_processes and --process_id (--num_processes=1 runs alone)"
            )
        return {}  # JAX detects this case, but has no `cluster_detection_method` for it.
    return None


def is_tpu_pod(env: Mapping[str, str]) -> bool:
    """Returns whether this machine is one of several hosts of a TPU slice or multislice."""
    # GKE lists the hosts in the environment. A TPU VM has them only in its metadata, which libtpu
    # reads too.
    if "TPU_WORKER_HOSTNAMES" in env:
        return "," in env["TPU_WORKER_HOSTNAMES"] or int(env.get("MEGASCALE_NUM_SLICES", 1)) > 1
    return jax_internals.get_tpu_vm_host_count() > 1


def validate_requested_platform() -> None:
    """Raises `DeviceError` if `JAX_PLATFORMS` starts with cuda and JAX fell back to the CPU.

    JAX skips that platform without an error when the driver shows no GPU. A machine that has
    neither a GPU nor JAX's CUDA plugin is only simulating a launch, so it passes.
    """
    platforms = jax.config.values["jax_platforms"] or ""
    if not platforms.startswith("cuda") or importlib.util.find_spec("jax_plugins") is None:
        return
    if jax.default_backend() == "cpu":
        raise DeviceError(
            f"JAX_PLATFORMS={platforms} requires a GPU, but the NVIDIA driver shows none; "
            "start again on a machine that has one"
        )


def _get_slurm_gpu_ids(env: Mapping[str, str]) -> list[int] | None:
    """Returns this task's equal share of its node's GPUs. JAX's default is one for each task."""
    gpu_count = len([name for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    tasks_per_node = int(env["SLURM_STEP_NUM_TASKS"]) // int(env.get("SLURM_STEP_NUM_NODES", 1))
    if "SLURM_GPUS_PER_TASK" in env or gpu_count < tasks_per_node:
        # Slurm has already restricted each task to its share.
        return list(range(gpu_count)) if gpu_count else None
    gpus_per_task = gpu_count // tasks_per_node
    first_id = gpus_per_task * int(env["SLURM_LOCALID"])
    return list(range(first_id, first_id + gpus_per_task))


def _parse_vertex_cluster_spec(text: str) -> ClusterArguments | None:
    """Returns the arguments that Vertex's `CLUSTER_SPEC` describes, or None for one process."""
    try:
        spec = json.loads(text)
        pools = {name: spec["cluster"].get(name, []) for name in VERTEX_TRAINING_POOLS}
        addresses = [address for pool in pools.values() for address in pool]
        if len(addresses) < 2:
            return None
        local_address = pools[spec["task"]["type"]][spec["task"]["index"]]
        rank = addresses.index(local_address)
        return _create_explicit_arguments(addresses[0], len(addresses), rank)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"CLUSTER_SPEC is not in Vertex's format: {error!r}") from None


def _create_explicit_arguments(coordinator: str, process_count: int, rank: int) -> ClusterArguments:
    """Returns the arguments of `jax.distributed.initialize` for `--coordinator` and its flags."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise InputError(f"--coordinator={coordinator} is not of the form HOST:PORT")
    if not 0 <= rank < process_count:
        raise InputError(
            f"--process_id={rank} must be at least 0 and less than --num_processes={process_count}"
        )
    return {
        "coordinator_address": coordinator,
        "num_processes": process_count,
        "process_id": rank,
        "cluster_detection_method": "deactivate",
        # By default JAX listens on every interface, even for a job on one machine.
        "coordinator_bind_address": coordinator if host in ("localhost", "127.0.0.1") else None,
    }


def _validate_port_is_free(coordinator: str, bind_address: str | None) -> None:
    """Raises `Stopped` if the coordinator's port is in use, which would crash JAX."""
    host = bind_address.rpartition(":")[0] if bind_address else ""
    port = int(coordinator.rpartition(":")[2])
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Stopped(
                    f"the port of --coordinator={coordinator} is in use, perhaps by a job that "
                    "is still exiting; start again, or choose another port"
                ) from None


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _report_failed_rendezvous(_: int) -> None:
    message = "crossbeam: the rendezvous of the hosts failed; run the same command to retry\n"
    os.write(2, message.encode())
    os._exit(Stopped.status)


@contextlib.contextmanager
def _exit_on_abort() -> Iterator[None]:
    """Turns JAX's abort after a failed rendezvous into exit status 75.

    JAX raises no exception for it, and a Python signal handler would never run.
    """
    # Only the main thread can restore the handler afterwards.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.getsignal(signal.SIGABRT)
    ctypes.CDLL(None).signal(signal.SIGABRT, _report_failed_rendezvous)
    try:
        yield
    finally:
        signal.signal(signal.SIGABRT, previous_handler or signal.SIG_DFL)
