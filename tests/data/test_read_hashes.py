"""A save stores only the hashes that are new, and a resume checks its reads against them all."""

import shutil

import numpy as np
import pytest
from support.toy_workloads import RegressionWorkload, make_toy_config

import crossbeam
from crossbeam.analysis import inspection
from crossbeam.data import sources
from crossbeam.data.checked_source import CheckedSource
from crossbeam.experiment import data_hashes
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.storage.read_hash_files import HashFileWriter
from crossbeam.storage.run_directory import RunDirectory

EXAMPLE_COUNT = 1000
READS_PER_SAVE = 100


def create_reader(offset=0):
    """Returns a reader of integers. Another `offset` changes every example."""
    return CheckedSource(np.arange(EXAMPLE_COUNT) + offset, "key", is_active=True)


def read_and_save(reader, workdir, save_count):
    """Reads the next `READS_PER_SAVE` examples before each save of one start."""
    writer = HashFileWriter(RunDirectory(workdir).path)
    for save_index in range(save_count):
        for index in range(save_index * READS_PER_SAVE, (save_index + 1) * READS_PER_SAVE):
            reader[index]
        data_hashes.save_hashes([reader], writer)
    RunDirectory(workdir).write_last_saved_step(1)


def restore_reader(workdir, offset=0):
    """Returns a new reader that checks its reads against the hashes stored in `workdir`."""
    reader = create_reader(offset)
    data_hashes.restore_hashes(
        [reader], RunDirectory(workdir), CheckpointMetadata({}, {}, step=1), []
    )
    return reader


def count_rejected_examples(reader):
    rejected_count = 0
    for index in range(EXAMPLE_COUNT):
        try:
            reader[index]
        except crossbeam.InputError:
            rejected_count += 1
    return rejected_count


def test_save_size_does_not_grow_with_earlier_reads(tmp_path):
    read_and_save(create_reader(), tmp_path, save_count=8)
    sizes = [file.stat().st_size for file in (tmp_path / "read_hashes").iterdir()]
    assert len(sizes) == 7
    assert len(set(sizes)) == 1
    assert (tmp_path / "read_hashes.json").stat().st_size < 2 * sizes[0]


def test_resume_restores_hashes_from_all_earlier_starts(tmp_path):
    read_and_save(create_reader(), tmp_path, save_count=8)
    read_and_save(restore_reader(tmp_path), tmp_path, save_count=1)
    assert not list((tmp_path / "read_hashes").iterdir())
    assert count_rejected_examples(restore_reader(tmp_path)) == 0
    assert count_rejected_examples(restore_reader(tmp_path, offset=1)) == 8 * READS_PER_SAVE


def test_stale_increments_from_killed_process_are_ignored(tmp_path):
    workdir = tmp_path / "run"
    workdir.mkdir()
    read_and_save(create_reader(), workdir, save_count=3)
    stale_increments = shutil.copytree(workdir / "read_hashes", tmp_path / "stale")
    read_and_save(create_reader(offset=1), workdir, save_count=1)  # As after --allow_change=data.
    shutil.copytree(stale_increments, workdir / "read_hashes", dirs_exist_ok=True)
    assert count_rejected_examples(restore_reader(workdir, offset=1)) == 0


class UnfingerprintedSource:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return {"x": np.full(8, index / len(self), np.float32), "y": 1.0, "index": 0.0}


class UnfingerprintedWorkload(RegressionWorkload):
    def train_data(self):
        return UnfingerprintedSource()


@pytest.mark.parametrize("pattern", ["read_hashes.json", "read_hashes/*"])
def test_corrupt_hash_file_is_reported_and_replaced_on_resume(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(sources, "PROBE_SECONDS", 0)
    crossbeam.train(make_toy_config(UnfingerprintedWorkload, checkpoint__every=2), tmp_path)
    assert inspection.verify_run(tmp_path) == {}
    file = next(tmp_path.glob(pattern))
    file.write_bytes(file.read_bytes()[:-1])
    assert list(inspection.verify_run(tmp_path)) == [str(file.relative_to(tmp_path))]
    crossbeam.train(
        make_toy_config(UnfingerprintedWorkload, steps=12), tmp_path, allow_change="steps"
    )
    assert inspection.verify_run(tmp_path) == {}
