"""Detection of a multi-process job from a scheduler's environment variables."""

import pytest

from crossbeam import InputError
from crossbeam.runtime import distributed_init

SLURM_STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.mark.parametrize(
    ("env", "expected_gpu_ids"),
    [
        ({"SLURM_STEP_NUM_NODES": "1"}, [1]),
        ({"SLURM_STEP_NUM_NODES": "2"}, [2, 3]),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_PER_TASK": "4"}, [0, 1, 2, 3]),
    ],
)
def test_slurm_tasks_share_gpus_of_their_node(env, expected_gpu_ids):
    assert distributed_init.detect_cluster(SLURM_STEP | env)["local_device_ids"] == expected_gpu_ids


@pytest.mark.parametrize(
    "env",
    [
        {"TPU_WORKER_HOSTNAMES": "a,b"},
        {"KUBERNETES_SERVICE_HOST": "x", "JOB_COMPLETION_INDEX": "0"},
    ],
    ids=["tpu_pod", "indexed_job"],
)
def test_tpu_pod_and_indexed_job_use_jax_detection(env):
    assert distributed_init.detect_cluster(env) == {}


@pytest.mark.parametrize("env", [{}, {"SLURM_NTASKS": "8"}, {"KUBERNETES_SERVICE_HOST": "x"}])
def test_single_task_is_not_detected_as_cluster(env):
    assert distributed_init.detect_cluster(env) is None


def test_coordinator_without_process_id_is_rejected():
    with pytest.raises(InputError, match="together"):
        distributed_init.initialize_distributed("127.0.0.1:1", 2)
