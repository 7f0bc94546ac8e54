"""A launched run finds its snapshot after a move, and never uses a corrupt one."""

import hashlib
import os
import re
import shutil
from pathlib import Path

import pytest
from support.datasets import generate_text
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam.cluster.snapshot_archive import pack_archive, store_archive, unpack_snapshot

FILES = {"data/a.txt": generate_text(3000).encode(), "task.py": b"SCALE = 1\n"}


def store_snapshot(workdir):
    """Stores `FILES` as `launch` does, and returns their `SnapshotSpec`."""
    archive = pack_archive(FILES, workdir)
    archive_path = workdir / ".projects" / f"{hashlib.sha256(archive).hexdigest()[:20]}.zip"
    store_archive(archive, str(archive_path))
    return {"archive": str(archive_path), "links": [], "origin": ""}


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture(scope="module")
def moved_sweep(tmp_path_factory):
    """A sweep's directory, whose one unit was trained from its snapshot at another path."""
    root = tmp_path_factory.mktemp("snapshots")
    data_path = unpack_snapshot(store_snapshot(root / "old")) / "data/a.txt"
    config = make_tiny_config(data_path, steps=2, model__layers=1, optimizer__schedule="constant")
    crossbeam.train(config, root / "old/seed=0")
    return (root / "old").rename(root / "new")


@pytest.fixture(scope="module")
def moved_run(moved_sweep):
    return crossbeam.load(moved_sweep / "seed=0")


@pytest.fixture
def unit_directory(moved_sweep, tmp_path):
    """The unit in a copy of `moved_sweep`, which a test may modify."""
    return shutil.copytree(moved_sweep, tmp_path / "copy") / "seed=0"


def test_moved_run_reproduces_its_eval_loss(moved_run):
    expected = read_metrics(moved_run.workdir)[-1]["eval/loss"]
    assert moved_run.evaluate()["eval/loss"] == pytest.approx(expected)


def test_moved_run_predicts(moved_run):
    assert moved_run.predict("the", max_tokens=1) is not None


def test_moved_run_reads_its_training_batches(moved_run):
    assert moved_run.batch(1, readable=True)[0].encode() in FILES["data/a.txt"]


def test_moved_run_resumes(unit_directory):
    config = crossbeam.get_config(crossbeam.load(unit_directory).config)
    config.steps = 3
    assert crossbeam.train(config, unit_directory).step == 3


@pytest.mark.parametrize("corruption", ["data", "manifest", "missing directory"])
def test_load_unpacks_corrupt_snapshot_again(unit_directory, corruption):
    (data_path,) = unit_directory.parent.glob(".projects/*/data/a.txt")
    snapshot_root = data_path.parents[1]
    if corruption == "missing directory":
        shutil.rmtree(snapshot_root)
    elif corruption == "data":
        flip_bit(data_path)
    else:
        flip_bit(snapshot_root.with_suffix(".manifest"))
    run = crossbeam.load(unit_directory)
    assert Path(run.config.data.train).read_bytes() == FILES["data/a.txt"]


def test_unpack_repairs_corrupt_and_missing_files(tmp_path):
    snapshot = store_snapshot(tmp_path)
    directory = unpack_snapshot(snapshot)
    flip_bit(directory / "task.py")
    os.remove(directory / "data/a.txt")
    assert unpack_snapshot(snapshot) == directory
    assert (directory / "task.py").read_bytes() == FILES["task.py"]
    assert (directory / "data/a.txt").read_bytes() == FILES["data/a.txt"]


def test_unpack_removes_cached_bytecode(tmp_path):
    snapshot = store_snapshot(tmp_path)
    bytecode_directory = unpack_snapshot(snapshot) / "__pycache__"
    bytecode_directory.mkdir()
    unpack_snapshot(snapshot)
    assert not bytecode_directory.exists()


@pytest.fixture
def corrupt_snapshot(tmp_path):
    """A snapshot in `tmp_path` whose archive and unpacked copy are both corrupt."""
    snapshot = store_snapshot(tmp_path)
    flip_bit(unpack_snapshot(snapshot) / "task.py")
    flip_bit(Path(snapshot["archive"]))
    return snapshot


def test_error_names_corrupt_archive(corrupt_snapshot):
    expected_message = f"{corrupt_snapshot['archive']} is corrupt"
    with pytest.raises(crossbeam.InputError, match=re.escape(expected_message)):
        unpack_snapshot(corrupt_snapshot)


def test_next_launch_replaces_corrupt_archive(corrupt_snapshot, tmp_path):
    store_snapshot(tmp_path)
    assert (unpack_snapshot(corrupt_snapshot) / "task.py").read_bytes() == FILES["task.py"]
