"""A resume falls back past a corrupt checkpoint, and never mistakes another failure for one."""

import os
import shutil

import pytest
from support.corruption import find_largest_data_file, flip_bit
from support.runs import read_directory_contents, read_metrics, read_training_result
from support.toy_workloads import AugmentedWorkload, make_toy_config

import crossbeam
from crossbeam.analysis import inspection


def make_config(**changes):
    return make_toy_config(AugmentedWorkload, checkpoint__every=5, eval_every=5, **changes)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """The directory of a finished run, with checkpoints at steps 5 and 10."""
    workdir = tmp_path_factory.mktemp("reference")
    crossbeam.train(make_config(), workdir)
    return workdir


@pytest.fixture
def workdir(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def corrupt_orbax_metadata(checkpoint):
    file = checkpoint / "_CHECKPOINT_METADATA"
    flip_bit(file, index=int(0.9 * file.stat().st_size), bit=2)


def corrupt_weights(checkpoint):
    flip_bit(find_largest_data_file(checkpoint / "weights"), bit=2)


def truncate_weights(checkpoint):
    os.truncate(find_largest_data_file(checkpoint / "weights"), 10)


CORRUPTIONS = {
    "metadata_flipped": lambda checkpoint: flip_bit(checkpoint / "record.json", bit=2),
    "metadata_deleted": lambda checkpoint: (checkpoint / "record.json").unlink(),
    "orbax_metadata_flipped": corrupt_orbax_metadata,
    "array_truncated": truncate_weights,
    "array_flipped": corrupt_weights,
    "optimizer_state_deleted": lambda checkpoint: shutil.rmtree(checkpoint / "training"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_resume_quarantines_corrupt_checkpoint_and_uses_previous(
    reference_run, workdir, capsys, corruption
):
    CORRUPTIONS[corruption](workdir / "checkpoints/10")
    corrupt_contents = read_directory_contents(workdir / "checkpoints/10")
    assert list(inspection.verify_run(workdir)) == [10]

    crossbeam.train(make_config(), workdir)

    assert "Checkpoint 10 is corrupt" in capsys.readouterr().err
    assert read_training_result(workdir) == read_training_result(reference_run)
    quarantined = [read_directory_contents(path) for path in workdir.glob("damaged/10-*")]
    assert quarantined == [corrupt_contents]


@pytest.mark.parametrize("corrupt", [corrupt_weights, shutil.rmtree])
def test_resume_without_intact_checkpoint_fails_and_writes_nothing(workdir, corrupt):
    for checkpoint in (workdir / "checkpoints").iterdir():
        corrupt(checkpoint)
    expected_contents = read_directory_contents(workdir)
    with pytest.raises(crossbeam.Error, match="no intact checkpoint") as raised:
        crossbeam.train(make_config(), workdir)
    assert raised.value.status == 1
    assert read_directory_contents(workdir) == expected_contents


def test_unreadable_checkpoint_is_not_treated_as_corrupt(reference_run, workdir):
    # Reading a symbolic link to itself fails even for root.
    (workdir / "checkpoints/10/weights/loop").symlink_to("loop")
    with pytest.raises(crossbeam.Error, match="checkpoint 10 is temporarily unreadable"):
        crossbeam.train(make_config(), workdir)
    assert read_directory_contents(workdir) == read_directory_contents(reference_run)


@pytest.fixture
def workdir_with_uncommitted_checkpoints(workdir):
    (workdir / "checkpoints/77").mkdir()
    (workdir / "checkpoints/15.orbax-checkpoint-tmp").mkdir()
    return workdir


def test_uncommitted_directory_is_not_a_checkpoint(workdir_with_uncommitted_checkpoints):
    workdir = workdir_with_uncommitted_checkpoints
    assert crossbeam.load(workdir, config=make_toy_config(AugmentedWorkload)).step == 10
    assert inspection.verify_run(workdir) == {}


def test_load_evaluate_and_verify_write_nothing(workdir_with_uncommitted_checkpoints):
    workdir = workdir_with_uncommitted_checkpoints

    def read_change_times():  # Read-only permissions wouldn't stop root.
        return {path: path.stat().st_ctime_ns for path in [workdir, *workdir.rglob("*")]}

    expected_times = read_change_times()
    run = crossbeam.load(workdir, config=make_toy_config(AugmentedWorkload))
    assert run.evaluate()["eval/loss"] == read_metrics(workdir)[-1]["eval/loss"]
    inspection.verify_run(workdir)
    assert read_change_times() == expected_times


@pytest.mark.parametrize("file_name", ["run.json", "saved.json", "config.json"])
def test_resume_survives_corrupt_json_file(reference_run, workdir, file_name):
    flip_bit(workdir / file_name, index=0, bit=2)
    assert crossbeam.train(make_config(steps=15), workdir).step == 15
    assert read_metrics(workdir)[:10] == read_metrics(reference_run)


def test_resume_with_batch_norm_rejects_changed_microbatches(workdir):
    config = make_toy_config(AugmentedWorkload, batch_size=16, microbatches=2)
    with pytest.raises(crossbeam.InputError, match="--allow_change=.*microbatches"):
        crossbeam.train(config, workdir, allow_change="batch_size")


def test_resume_with_batch_norm_rejects_device_batch(workdir):
    with pytest.raises(crossbeam.InputError, match="BatchNorm"):
        crossbeam.train(make_toy_config(AugmentedWorkload, device_batch=1), workdir)
