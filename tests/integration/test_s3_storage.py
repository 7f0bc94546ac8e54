"""Runs in a real MinIO server on loopback, with s3fs, TensorStore and botocore."""

import contextlib
import dataclasses
import json
import shutil
import signal
import subprocess
from pathlib import Path

import botocore.session
import pytest
from support.processes import find_free_port, finish_process, run_command, start_command, wait_until
from support.runs import read_training_result
from support.tiny_configs import build_train_args

pytestmark = pytest.mark.isolated

WORKDIR = "s3://bucket/run"
CHECKPOINT_INTERVAL = 100
SETTINGS = {
    "steps": 2400,
    "checkpoint__every": CHECKPOINT_INTERVAL,
    "log_every": 10,
    "eval_every": 0,
}


class MinioServer:
    """A MinIO process with one bucket, named `bucket`, and a client for it."""

    def __init__(self, data_directory, port):
        address = f"--address=127.0.0.1:{port}"
        self._command = ["minio", "server", "--quiet", address, str(data_directory)]
        self.client = botocore.session.get_session().create_client("s3")
        self.start()
        self.client.create_bucket(Bucket="bucket")

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready, self._process)

    def _is_ready(self):
        try:
            self.client.list_buckets()
        except Exception:
            return False
        return True

    def stop(self):
        self._process.kill()
        self._process.wait()

    def list_object_sizes(self, prefix):
        response = self.client.list_objects_v2(Bucket="bucket", Prefix=prefix)
        return {entry["Key"]: entry["Size"] for entry in response.get("Contents", [])}

    def read_object(self, key):
        return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()

    def write_object(self, key, content):
        self.client.put_object(Bucket="bucket", Key=key, Body=content)

    def get_latest_step(self):
        """Returns the step of the latest committed checkpoint, or 0."""
        keys = self.list_object_sizes("run/checkpoints/")
        steps = [int(key.split("/")[2]) for key in keys if key.endswith("/record.json")]
        return max(steps, default=0)


@contextlib.contextmanager
def run_minio(data_directory):
    """Starts MinIO, points every client at it, and yields the `MinioServer`."""
    if not shutil.which("minio"):
        pytest.skip("needs conda-forge's minio-server")
    port = find_free_port()
    environment = {
        "MINIO_ROOT_USER": "crossbeam",
        "MINIO_ROOT_PASSWORD": "for-tests-only",
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_CI_CD": "1",
        "AWS_ACCESS_KEY_ID": "crossbeam",
        "AWS_SECRET_ACCESS_KEY": "for-tests-only",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "CROSSBEAM_LEASE_SECONDS": "6",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        server = MinioServer(data_directory, port)
        try:
            yield server
        finally:
            server.stop()


def start_writer(minio, args):
    """Starts or resumes the run, and returns its process once it has saved a new checkpoint."""
    previous_step = max(minio.get_latest_step(), CHECKPOINT_INTERVAL)
    process = start_command(*args)
    wait_until(lambda: minio.get_latest_step() > previous_step, process)
    return process


def replace_suspended_writer(minio, args, first_writer):
    """Suspends `first_writer` until a second one has saved, and returns the first's stderr."""
    first_writer.send_signal(signal.SIGSTOP)
    second_writer = start_writer(minio, args)
    first_writer.send_signal(signal.SIGCONT)
    second_writer.terminate()
    finish_process(second_writer, 75)
    _, stderr = finish_process(first_writer, 75)
    return stderr


def restart_server_during_training(minio, args):
    process = start_writer(minio, args)
    minio.stop()
    minio.start()
    process.terminate()
    _, stderr = process.communicate(timeout=120)
    assert process.returncode in (1, 75), stderr


def kill_writer_during_save(minio, args):
    def has_started_next_save():
        next_step = minio.get_latest_step() + CHECKPOINT_INTERVAL
        return minio.list_object_sizes(f"run/checkpoints/{next_step}/")

    process = start_writer(minio, args)
    wait_until(has_started_next_save, process)
    process.kill()
    finish_process(process, -signal.SIGKILL)


def corrupt_latest_checkpoint(minio, corruption):
    sizes = minio.list_object_sizes(f"run/checkpoints/{minio.get_latest_step()}/")
    largest_key = max(sizes, key=sizes.get)
    if corruption == "delete":
        minio.client.delete_object(Bucket="bucket", Key=largest_key)
        return
    content = bytearray(minio.read_object(largest_key))
    content[len(content) // 2] ^= 1
    if corruption == "truncate":
        content = content[:99]
    minio.write_object(largest_key, bytes(content))


@dataclasses.dataclass
class DisruptedRun:
    """A run that finished despite a second writer, a server restart, kills and corruption."""

    status_stdout: str  # Of `crossbeam status`, while the first writer was training.
    replaced_writer_stderr: str
    final_resume_stderr: str
    relaunch_stderr: str  # Of `crossbeam launch`, after the run had finished.
    local_copy: Path


@pytest.fixture(scope="module")
def disrupted_run(tmp_path_factory, text):
    with run_minio(tmp_path_factory.mktemp("minio")) as minio:
        minio.write_object("data/part.txt", text.read_bytes())
        args = build_train_args(WORKDIR, "s3://bucket/data", **SETTINGS)
        first_writer = start_writer(minio, args)
        status_stdout, _ = run_command("status", f"--workdir={WORKDIR}")
        replaced_writer_stderr = replace_suspended_writer(minio, args, first_writer)
        restart_server_during_training(minio, args)
        for corruption in "flip", "truncate", "delete":
            kill_writer_during_save(minio, args)
            corrupt_latest_checkpoint(minio, corruption)
        _, final_resume_stderr = run_command(*args)
        _, relaunch_stderr = run_command("launch", *args[1:])

        directory = tmp_path_factory.mktemp("copy")
        for key in minio.list_object_sizes("run/"):
            (directory / key).parent.mkdir(parents=True, exist_ok=True)
            (directory / key).write_bytes(minio.read_object(key))
    return DisruptedRun(
        status_stdout,
        replaced_writer_stderr,
        final_resume_stderr,
        relaunch_stderr,
        directory / "run",
    )


def test_disrupted_run_matches_uninterrupted_local_run(disrupted_run, tmp_path, text):
    run_command(*build_train_args(tmp_path, text, **SETTINGS))
    assert read_training_result(disrupted_run.local_copy) == read_training_result(tmp_path)


def test_status_reports_live_writer(disrupted_run):
    assert "running" in disrupted_run.status_stdout


def test_suspended_writer_loses_lease(disrupted_run):
    assert "lost the lease" in disrupted_run.replaced_writer_stderr


def test_resume_quarantines_each_corrupt_checkpoint(disrupted_run):
    assert "is corrupt" in disrupted_run.final_resume_stderr
    assert len(list(disrupted_run.local_copy.glob("damaged/*"))) == 3


def test_finished_run_has_no_lease_and_no_partial_checkpoint(disrupted_run):
    assert not (disrupted_run.local_copy / "lock").exists()
    assert len(list(disrupted_run.local_copy.glob("checkpoints/*"))) == 3


def test_launch_skips_finished_run(disrupted_run):
    assert "finished, so skipped" in disrupted_run.relaunch_stderr


def build_launch_args(text):
    train_args = build_train_args(WORKDIR, text, steps=10**7, mesh__fsdp=2, checkpoint__every=50)
    return ["launch", *train_args[1:], "--hosts=2"]


@pytest.fixture
def minio(tmp_path_factory):
    with run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


def test_two_host_launch_holds_lease_until_stopped(minio, text):
    launcher = start_command(*build_launch_args(text))
    wait_until(minio.get_latest_step, launcher)
    _, stderr = run_command(*build_train_args(WORKDIR, text), status=2)
    assert "another process is training" in stderr

    run_command("stop", f"--workdir={WORKDIR}")
    finish_process(launcher, 75)
    logs, _ = run_command("logs", f"--workdir={WORKDIR}")
    assert "stopped and saved" in logs
    inspect_output, _ = run_command("inspect", f"--workdir={WORKDIR}", "--verify", "--json")
    assert json.loads(inspect_output)["damaged"] == {}


def test_launch_rejects_versioned_bucket(minio, text):
    minio.client.put_bucket_versioning(
        Bucket="bucket", VersioningConfiguration={"Status": "Enabled"}
    )
    _, stderr = run_command(*build_launch_args(text), status=2)
    assert "aws s3api put-bucket-versioning --bucket bucket" in stderr


def test_missing_bucket_is_input_error(minio, text):
    _, stderr = run_command(*build_train_args("s3://absent/run", text), status=2)
    assert "s3://absent/run" in stderr
