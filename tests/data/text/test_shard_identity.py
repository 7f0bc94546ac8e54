"""A token shard is identified by its content, even if it is too large to hash at startup."""

import json
import shutil

import numpy as np
import pytest
from support.runs import read_training_result
from support.tiny_configs import make_tiny_config, resolve_workload
from support.training_tokens import read_training_tokens

import crossbeam
from crossbeam import InputError
from crossbeam.data.text import shard_blocks, token_shards
from crossbeam.storage import paths


def make_extendable_config(shard_path, steps):
    return make_tiny_config(
        shard_path, steps=steps, optimizer__schedule="constant", model__layers=1
    )


def edit_middle_token(shard_path):
    tokens = np.fromfile(shard_path, "<u2")
    tokens[len(tokens) // 2] = 0
    tokens.tofile(shard_path)


@pytest.fixture
def large_shard(tmp_path, monkeypatch):
    """A shard that counts as too large to hash in full."""
    monkeypatch.setattr(token_shards, "MAX_FULLY_HASHED_BYTES", 0)
    path = tmp_path / "train.bin"
    np.random.default_rng(0).integers(1, 256, 400_000).astype("<u2").tofile(path)
    return path


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
@pytest.mark.parametrize("zero_count", [0, 10_000])
def test_dtype_of_headerless_shard_is_detected(tmp_path, dtype, zero_count):
    token_ids = [0] * zero_count + np.random.default_rng(0).integers(256, size=20_000).tolist()
    np.array(token_ids, dtype).tofile(tmp_path / "train.bin")
    assert read_training_tokens(make_tiny_config(tmp_path, data__holdout=0)) == token_ids


def test_shards_with_equal_ends_and_sizes_are_not_duplicates(tmp_path):
    rng = np.random.default_rng(0)
    shared_end = np.ones(token_shards.SAMPLE_BYTES // 2, int)
    train_ids = np.r_[shared_end, rng.integers(2, 256, 500), shared_end]
    eval_ids = np.r_[shared_end, rng.integers(2, 256, 500), shared_end]
    train_ids.astype("<u2").tofile(tmp_path / "train.bin")
    eval_ids.astype("<u2").tofile(tmp_path / "val.bin")
    config = make_tiny_config(tmp_path / "train.bin", data__eval=f"{tmp_path}/val.bin")
    assert read_training_tokens(config) == train_ids.tolist()


@pytest.mark.parametrize("is_branch", [False, True])
def test_edit_in_middle_of_large_shard_requires_allow_change(tmp_path, large_shard, is_branch):
    crossbeam.train(make_extendable_config(large_shard, steps=1), tmp_path / "run")
    edit_middle_token(large_shard)
    config = make_extendable_config(large_shard, steps=2)
    config.branch_from = str(tmp_path / "run") if is_branch else ""
    workdir = tmp_path / ("branch" if is_branch else "run")
    with pytest.raises(InputError, match=r"train\.bin has changed.*--allow_change=data\.train"):
        crossbeam.train(config, workdir)
    crossbeam.train(config, workdir, allow_change="data.train")
    assert json.loads((workdir / "run.json").read_text())["changes"][-1]["field"] == "data.train"


def test_shard_beyond_startup_budget_is_verified_on_read(tmp_path, large_shard, monkeypatch):
    monkeypatch.setattr(shard_blocks, "LOCAL_START_BYTES", 1)
    crossbeam.train(make_extendable_config(large_shard, steps=10), tmp_path / "run")
    edit_middle_token(large_shard)
    with pytest.raises(InputError, match=r"train\.bin has changed"):
        crossbeam.train(make_extendable_config(large_shard, steps=20), tmp_path / "run")


def test_resume_on_copy_of_large_shard_gives_same_weights(tmp_path, large_shard, monkeypatch):
    monkeypatch.setattr(shard_blocks, "LOCAL_START_BYTES", 1)
    crossbeam.train(make_extendable_config(large_shard, steps=4), tmp_path / "uninterrupted")
    crossbeam.train(make_extendable_config(large_shard, steps=2), tmp_path / "resumed")
    copied_shard = shutil.copy(large_shard, tmp_path / "copy.bin")
    crossbeam.train(make_extendable_config(copied_shard, steps=4), tmp_path / "resumed")
    expected = read_training_result(tmp_path / "uninterrupted")[0]
    assert read_training_result(tmp_path / "resumed")[0] == expected


def test_startup_reads_under_a_mebibyte_of_a_terabyte_shard(tmp_path, monkeypatch):
    with (tmp_path / "train.bin").open("wb") as stream:
        stream.write(np.arange(1, 201, dtype="<u2").tobytes())
        stream.truncate(2**40)  # The file is sparse.
    read_range = paths.read_range
    read_sizes = []

    def record_read(path, start, size):
        read_sizes.append(size)
        return read_range(path, start, size)

    monkeypatch.setattr(paths, "read_range", record_read)
    workload = resolve_workload(make_tiny_config(tmp_path))
    assert workload.mixture()[0][0].tolist() == list(range(1, 18))
    assert len(workload.eval_data()) > 0
    assert sum(read_sizes) < 2**20
