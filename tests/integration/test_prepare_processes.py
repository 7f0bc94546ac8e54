"""Several processes tokenize one corpus: the workers of `prepare`, or the hosts of a run."""

import shutil
import signal

import pytest
from support.datasets import generate_text
from support.processes import (
    finish_hosts,
    finish_process,
    run_command,
    start_command,
    start_hosts,
    wait_until,
)
from support.runs import read_directory_contents
from support.tiny_configs import build_train_args

from crossbeam.data.text.prepared_store import STORE_DIRECTORY_NAME


def build_config_args(corpus):
    return ["--config=lm_tiny", f"--config.data.train={corpus}"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """A directory of eight files, each of which is large enough to be a part."""
    directory = tmp_path_factory.mktemp("corpus")
    text = generate_text(100_000)
    for index in range(8):
        (directory / f"{index}.txt").write_text(f"{index} {text * 90}")
    return directory


@pytest.fixture(scope="module")
def expected_files(corpus):
    """The content of the store that a single process writes."""
    run_command("prepare", *build_config_args(corpus))
    return read_directory_contents(corpus / STORE_DIRECTORY_NAME)


@pytest.fixture
def store(corpus, expected_files):
    """The path of the corpus's store, which does not exist."""
    shutil.rmtree(corpus / STORE_DIRECTORY_NAME, ignore_errors=True)
    return corpus / STORE_DIRECTORY_NAME


@pytest.mark.slow
def test_four_workers_write_same_store_after_one_is_killed(corpus, store, expected_files):
    commands = [
        ["prepare", *build_config_args(corpus), "--workers=4", f"--worker={index}"]
        for index in range(4)
    ]
    killed_worker = start_command(*commands[0])
    wait_until(lambda: any(store.glob("*/*.partial")), killed_worker)
    killed_worker.kill()
    finish_process(killed_worker, -signal.SIGKILL)
    assert len(read_directory_contents(store)) < 6
    workers = [start_command(*command) for command in commands]
    for worker in workers:
        finish_process(worker)
    assert read_directory_contents(store) == expected_files


@pytest.mark.slow
def test_launch_writes_same_store(tmp_path, corpus, store, expected_files):
    launch_args = ["--prepare=2", "--parallel=2", f"--workdir={tmp_path}/jobs"]
    run_command("launch", *build_config_args(corpus), *launch_args)
    assert read_directory_contents(store) == expected_files


def test_only_primary_host_reads_text(tmp_path, text):
    env_by_rank = {rank: {"CROSSBEAM_CACHE": str(tmp_path / f"cache{rank}")} for rank in range(2)}
    args = build_train_args(tmp_path / "run", text, steps=2)
    finish_hosts(start_hosts(*args, env_by_rank=env_by_rank))
    assert len(list(tmp_path.glob("run/.cache/prepared/*/*.tokens"))) == 1
    assert not list(tmp_path.glob("cache1/digests/" + "?" * 32))
    assert not list(tmp_path.glob("cache?/tokens"))
