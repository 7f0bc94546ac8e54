"""Text from an `hf://datasets/` repository, which a local server provides."""

import pytest
from support.datasets import generate_text
from support.hub_server import serve_dataset
from support.processes import run_command
from support.runs import read_metrics, read_training_result
from support.tiny_configs import build_train_args

DATASET = "hf://datasets/lab/text"
FIRST_COMMIT = {
    "README.md": b"# Text",
    "data/a.txt": generate_text(3000).encode(),
    "data/b.txt": generate_text(3000, 1).encode(),
}
SECOND_COMMIT = {"data/a.txt": b"Another text altogether, of some length."}


def build_hub_env(url, directory):
    return {
        "HF_ENDPOINT": url,
        "HF_HOME": str(directory / "home"),
        "HF_HUB_ETAG_TIMEOUT": str(10**9),
    }


def run_training(workdir, data, steps, **options):
    args = build_train_args(workdir, data, steps=steps, optimizer__schedule="constant")
    return run_command(*args, **options)


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    """A run that was resumed after a new commit, the files that it downloaded, and the `env`."""
    directory = tmp_path_factory.mktemp("hub_dataset")
    commits = {"a" * 40: FIRST_COMMIT}
    with serve_dataset(commits) as (url, downloads):
        env = build_hub_env(url, directory)
        run_training(directory / "run", DATASET, steps=2, env=env)
        commits["b" * 40] = SECOND_COMMIT
        run_training(directory / "run", DATASET, steps=4, env=env)
        yield directory / "run", sorted(downloads), env


def test_resume_reads_commit_that_run_started_with(tmp_path, resumed_run):
    workdir, _, _ = resumed_run
    local_copy = tmp_path / "local"
    local_copy.mkdir()
    for name in "a.txt", "b.txt":
        (local_copy / name).write_bytes(FIRST_COMMIT[f"data/{name}"])
    run_training(tmp_path / "expected", local_copy, steps=4)
    assert read_training_result(workdir)[0] == read_training_result(tmp_path / "expected")[0]
    assert len(read_metrics(workdir)) == 4


def test_each_data_file_is_downloaded_once(resumed_run):
    _, downloads, _ = resumed_run
    assert downloads == ["data/a.txt", "data/b.txt"]


def test_missing_dataset_error_names_it(tmp_path, resumed_run):
    _, _, env = resumed_run
    args = build_train_args(tmp_path / "run", "hf://datasets/lab/none/*.txt")
    _, stderr = run_command(*args, env=env, status=2)
    assert "lab/none" in stderr


def test_prepare_writes_latest_commit_to_data_store(tmp_path, resumed_run):
    _, _, env = resumed_run
    run_command(
        "prepare",
        "--config=lm_tiny",
        f"--config.data.train={DATASET}/data/*.txt",
        f"--config.data.store={tmp_path}/store",
        env=env,
    )
    assert b"Another text" in next(tmp_path.glob("store/*/*.tokens")).read_bytes()
