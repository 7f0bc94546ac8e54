"""Queries nvidia-smi for the memory that other processes use on this process's GPUs."""

import os
import subprocess
from dataclasses import dataclass

QUERY_TIMEOUT_S = 10
# A process's memory outside of JAX's pool: the CUDA context, cuDNN, cuBLAS and NCCL's buffers.
CONTEXT_MIB = 2048
# A smaller fraction, such as a desktop's, fits beside JAX's pool and so causes no failure.
NEGLIGIBLE_FRACTION = 0.05
MAX_LISTED_PROCESSES = 3


@dataclass(frozen=True)
class Gpu:
    """A row of `nvidia-smi --query-gpu`."""

    index: int
    uuid: str
    used_mib: int
    total_mib: int


@dataclass(frozen=True)
class GpuProcess:
    """A row of `nvidia-smi --query-compute-apps`."""

    gpu_uuid: str
    pid: int
    used_mib: int
    name: str


def describe_external_usage() -> str:
    """Returns a clause for each GPU in use that other processes occupy, or an empty string."""
    gpus = _query_visible_gpus()
    if not gpus:
        return ""
    processes = _query_processes()
    clauses = [_describe_gpu_usage(ordinal, gpu, processes) for ordinal, gpu in gpus.items()]
    return "; ".join(filter(None, clauses))


def _describe_gpu_usage(ordinal: int, gpu: Gpu, processes: list[GpuProcess]) -> str:
    """Returns how much of `gpu` other processes use, or "" if that is negligible or unknown."""
    gpu_processes = [process for process in processes if process.gpu_uuid == gpu.uuid]
    local_processes = [process for process in gpu_processes if process.pid == os.getpid()]
    # In a container, nvidia-smi lists the host's pids, or no processes at all.
    local_mib = local_processes[0].used_mib if local_processes else _estimate_local_mib(ordinal)
    if local_mib is None:
        return ""
    external_mib = gpu.used_mib - local_mib
    if external_mib < NEGLIGIBLE_FRACTION * gpu.total_mib:
        return ""
    clause = (
        f"other processes hold {external_mib / 1024:.1f} GiB "
        f"of the {gpu.total_mib / 1024:.1f} GiB on GPU {gpu.index}"
    )
    external_processes = [process for process in gpu_processes if process.pid != os.getpid()]
    if external_processes:
        clause += f" (nvidia-smi lists {_describe_processes(external_processes)})"
    return clause


def _describe_processes(processes: list[GpuProcess]) -> str:
    largest = sorted(processes, key=lambda process: -process.used_mib)[:MAX_LISTED_PROCESSES]
    return ", ".join(
        f"pid {process.pid}, {process.name}, with {process.used_mib} MiB" for process in largest
    )


def _run_query(query: str) -> list[list[str]]:
    """Returns the four fields of each row, or no rows if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=QUERY_TIMEOUT_S, errors="replace"
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[field.strip() for field in line.split(",", 3)] for line in output.splitlines()]
    return [row for row in rows if len(row) == 4]


def _query_processes() -> list[GpuProcess]:
    rows = _run_query("--query-compute-apps=gpu_uuid,pid,used_memory,process_name")
    return [
        GpuProcess(uuid, int(pid), int(used), name)
        for uuid, pid, used, name in rows
        if pid.isdecimal() and used.isdecimal()
    ]


def _query_visible_gpus() -> dict[int, Gpu]:
    """Returns the GPUs that JAX uses in this process, by CUDA ordinal."""
    rows = _run_query("--query-gpu=index,uuid,memory.used,memory.total")
    # A figure that the driver withholds, as under MIG, is text such as "[N/A]".
    gpus = [
        Gpu(int(index), uuid, int(used), int(total))
        for index, uuid, used, total in rows
        if index.isdecimal() and used.isdecimal() and total.isdecimal()
    ]
    if not gpus:
        return {}
    by_ordinal = {gpu.index: gpu for gpu in gpus}
    visible_names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_names is not None:
        by_ordinal = {}
        for ordinal, name in enumerate(map(str.strip, visible_names.split(","))):
            matches = [gpu for gpu in gpus if _has_name(gpu, name)]
            if not matches:  # CUDA ignores an invalid entry and all that follow it.
                break
            by_ordinal[ordinal] = matches[0]

    import jax  # Not at the top, since the launcher imports this module.

    # Slurm's tasks on one node see the same GPUs, and each uses a part of them.
    selected_ordinals = str(jax.config.values["jax_cuda_visible_devices"]).split(",")
    return {
        ordinal: gpu
        for ordinal, gpu in by_ordinal.items()
        if selected_ordinals == ["all"] or str(ordinal) in selected_ordinals
    }


def _has_name(gpu: Gpu, name: str) -> bool:
    """Returns whether `name` is the index of `gpu`, or a prefix of its UUID."""
    return name == str(gpu.index) or (name.startswith("GPU-") and gpu.uuid.startswith(name))


def _estimate_local_mib(ordinal: int) -> int | None:
    """Returns an upper bound on this process's memory on a GPU, or None if JAX can't tell."""
    import jax

    try:
        devices = jax.local_devices(backend="gpu")
    except RuntimeError:  # The backend failed to initialize, so it has allocated nothing.
        return 0
    for device in devices:
        if device.local_hardware_id == ordinal:
            pool_bytes = (device.memory_stats() or {}).get("pool_bytes")
            return None if pool_bytes is None else pool_bytes // 2**20 + CONTEXT_MIB
    return 0
