"""`crossbeam.train` raises `Stopped` for a transient failure, and only for such a failure."""

import builtins
import errno
import os
import socket
from unittest import mock

import filelock
import jax
import pytest
from support.toy_workloads import RegressionWorkload, make_toy_config

import crossbeam
from crossbeam.runtime import failures

NCCL_FAILURE = "INTERNAL: nccl_communicator.cc:216: NCCL operation ncclGroupEnd() failed: "
NCCL_REMOTE_ERROR = NCCL_FAILURE + "remote process exited or there was a network error"
GPU_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes."
TRANSIENT_MESSAGES = [
    NCCL_REMOTE_ERROR,
    NCCL_FAILURE + "unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered",
    "INTERNAL: CUDA_ERROR_NVLINK_UNCORRECTABLE: uncorrectable NVLink error detected",
    "INTERNAL: Xid 79, GPU has fallen off the bus",
    "FAILED_PRECONDITION: Detected ICI link failures along 2 dimensions",
    "Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU devices.",
    "UNKNOWN: TPU initialization failed: open(/dev/accel3): Operation not permitted",
    "DEADLINE_EXCEEDED: Barrier timed out. Id: PjRT_Client_Connect",
]
PERMANENT_MESSAGES = [
    GPU_OUT_OF_MEMORY,
    NCCL_FAILURE + "unhandled cuda error. Last NCCL warning 'Cuda failure 2 'out of memory''.",
    NCCL_FAILURE + "invalid usage (run with NCCL_DEBUG=WARN for details)",
    "INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered",
    "INTERNAL: Core halted unexpectedly: a semaphore is nonzero upon exit from a Mosaic kernel",
    "INVALID_ARGUMENT: Executable expected 3 arguments but got 2",
    "Unable to initialize backend 'cdua': Backend 'cdua' is not in the list of known backends",
]


class JaxErrorWorkload(RegressionWorkload):
    def train_data(self):
        raise jax.errors.JaxRuntimeError(os.environ["TEST_ERROR_MESSAGE"])


def train_with_jax_error(message, workdir, monkeypatch):
    """Returns what `crossbeam.train` raises when JAX raises an error with `message`."""
    monkeypatch.setenv("TEST_ERROR_MESSAGE", message)
    with pytest.raises((crossbeam.Error, jax.errors.JaxRuntimeError)) as exception_info:
        crossbeam.train(make_toy_config(JaxErrorWorkload), workdir)
    return exception_info.value


@pytest.mark.parametrize("message", TRANSIENT_MESSAGES)
def test_device_or_network_error_raises_stopped(tmp_path, monkeypatch, message):
    error = train_with_jax_error(message, tmp_path, monkeypatch)
    assert isinstance(error, crossbeam.Stopped)
    assert message in str(error)


@pytest.mark.parametrize("message", PERMANENT_MESSAGES)
def test_out_of_memory_or_program_error_has_status_1(tmp_path, monkeypatch, message):
    assert getattr(train_with_jax_error(message, tmp_path, monkeypatch), "status", 1) == 1


class BuiltinErrorWorkload(RegressionWorkload):
    def train_data(self):
        raise getattr(builtins, os.environ["TEST_ERROR_CLASS"])(os.environ["TEST_ERROR_MESSAGE"])


@pytest.mark.parametrize(
    ("error_class", "message"),
    [
        (TimeoutError, "the solver took too long"),
        (RuntimeError, "no rendezvous point in this maze"),
        (RuntimeError, "the interpreted program ran out of memory"),
        (NotImplementedError, "TODO: NCCL statistics"),
        (ValueError, "ERROR: uncorrectable codeword"),
    ],
)
def test_workload_exception_propagates_unchanged(tmp_path, monkeypatch, error_class, message):
    monkeypatch.setenv("TEST_ERROR_CLASS", error_class.__name__)
    monkeypatch.setenv("TEST_ERROR_MESSAGE", message)
    with pytest.raises(error_class, match=message):
        crossbeam.train(make_toy_config(BuiltinErrorWorkload), tmp_path)


def test_unrelated_response_attribute_is_not_parsed_as_a_botocore_error():
    error = ValueError("the judge rejected the request")
    error.response = {"Error": "the prompt is empty"}
    assert failures.classify_exception(error) is None


class SocketTimeoutWorkload(RegressionWorkload):
    def train_data(self):
        client, server = socket.socketpair()
        with client, server, client.makefile("rb") as stream:
            client.settimeout(0.01)
            stream.read(1)


def test_socket_timeout_in_a_workload_raises_stopped_with_its_source_line(tmp_path):
    with pytest.raises(crossbeam.Stopped, match=r"test_failure_translation\.py:\d+\): timed out"):
        crossbeam.train(make_toy_config(SocketTimeoutWorkload), tmp_path)


@pytest.mark.parametrize(
    ("error_number", "expected_status"), [(errno.ESTALE, 75), (errno.EROFS, 2)]
)
def test_lock_failure_is_transient_only_in_an_outage(
    tmp_path, monkeypatch, error_number, expected_status
):
    error = OSError(error_number, os.strerror(error_number))
    monkeypatch.setattr(filelock.FileLock, "acquire", mock.Mock(side_effect=error))
    with pytest.raises(crossbeam.Error, match=error.strerror) as exception_info:
        crossbeam.train(make_toy_config(), tmp_path)
    assert exception_info.value.status == expected_status


@pytest.fixture
def install_nvidia_smi(tmp_path, monkeypatch):
    """Returns a function that puts a fake nvidia-smi on PATH, with an idle GPU 0 and a full GPU 1."""

    def install(process_rows, visible_devices):
        """Puts a fake nvidia-smi on PATH, which reports two GPUs and `process_rows`."""
        script = tmp_path / "bin/nvidia-smi"
        script.parent.mkdir()
        script.write_text(
            "#!/bin/sh\ncase $1 in\n"
            "--query-gpu=*) printf '0, GPU-aaaa, 300, 81920\\n1, GPU-bbbb, 71680, 81920\\n';;\n"
            f"*) printf '{process_rows}';;\nesac\n"
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)

    return install


@pytest.mark.parametrize("visible_devices", ["1", "0,1", "GPU-bb"])
def test_out_of_memory_names_the_process_that_holds_the_gpu(
    tmp_path, monkeypatch, install_nvidia_smi, visible_devices
):
    process_rows = f"GPU-bbbb, 1, 61440, server\\nGPU-bbbb, {os.getpid()}, 10240, python\\n"
    install_nvidia_smi(process_rows, visible_devices)
    message = str(train_with_jax_error(GPU_OUT_OF_MEMORY, tmp_path / "run", monkeypatch))
    assert "60.0 GiB of the 80.0 GiB on GPU 1" in message
    assert "pid 1, server" in message
    assert "crossbeam fit" not in message


@pytest.mark.parametrize(
    ("visible_devices", "pool_gib", "expected"),
    [("1", 8, "hold 60.0 GiB"), ("1", 69, "crossbeam fit"), ("0", 0, "crossbeam fit")],
)
def test_out_of_memory_in_a_container_identifies_this_process_by_its_pool_size(
    tmp_path, monkeypatch, install_nvidia_smi, visible_devices, pool_gib, expected
):
    class FakeGpuDevice:
        local_hardware_id = 0

        def memory_stats(self):
            return {"pool_bytes": pool_gib * 2**30}

    get_devices = jax.local_devices
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: [FakeGpuDevice()] if backend else get_devices()
    )
    install_nvidia_smi("", visible_devices)
    assert expected in str(train_with_jax_error(GPU_OUT_OF_MEMORY, tmp_path / "run", monkeypatch))
