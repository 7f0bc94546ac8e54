"""Resuming from a checkpoint: the data position, allowed changes, and old run formats."""

import dataclasses
import json
import shutil

import jax
import pytest
from support import ROOT
from support.datasets import generate_text
from support.runs import read_directory_contents, read_metrics
from support.tiny_configs import make_tiny_config
from support.toy_workloads import (
    AugmentedWorkload,
    PointSource,
    RegressionWorkload,
    make_toy_config,
)

import crossbeam
from crossbeam.analysis.inspection import describe_run
from crossbeam.data.sampler import MixtureSampler
from crossbeam.experiment.step_runner import StepRunner
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.storage.run_directory import RunDirectory


def make_recording_config(read_indices, example_count, **changes):
    """Returns a config whose training source appends each index that is read to `read_indices`."""

    class RecordingWorkload(RegressionWorkload):
        def train_data(self):
            return PointSource(example_count, read_indices)

    return make_toy_config(RecordingWorkload, **changes)


def test_resume_at_step_one_billion_reads_only_its_batches(tmp_path):
    read_indices = []
    crossbeam.train(make_recording_config(read_indices, 10**6, steps=1), tmp_path)
    old_path = RunDirectory(tmp_path).get_checkpoint_path(1)
    new_path = RunDirectory(tmp_path).get_checkpoint_path(10**9)
    metadata = dataclasses.replace(CheckpointMetadata.read(old_path), step=10**9, metrics_row={})
    old_path.rename(new_path)
    metadata.write(new_path)
    read_indices.clear()

    crossbeam.train(make_recording_config(read_indices, 10**6, steps=10**9 + 2), tmp_path)
    sampler = MixtureSampler(0, [10**6], [(0, [1])])
    assert set(read_indices) == {sampler[8 * 10**9 + offset][1] for offset in range(16)}
    assert len(read_indices) == 16
    assert describe_run(tmp_path)["examples_consumed"] == 8 * (10**9 + 2)


def test_resume_rejects_another_batch_size_by_default(tmp_path):
    crossbeam.train(make_toy_config(steps=1), tmp_path)
    expected_message = r"batch_size 8 -> 16.*--allow_change=batch_size"
    with pytest.raises(crossbeam.InputError, match=expected_message):
        crossbeam.train(make_toy_config(batch_size=16), tmp_path)


@pytest.fixture(scope="module")
def resized_run(tmp_path_factory):
    """One epoch of 120 examples: 5 steps of 8, and then 5 of 16.

    It is the workdir, and the indices that were read before and after the change.
    """
    workdir = tmp_path_factory.mktemp("resized")
    read_indices = []
    crossbeam.train(make_recording_config(read_indices, 120, steps=5), workdir)
    earlier_indices = set(read_indices)
    read_indices.clear()
    config = make_recording_config(read_indices, 120, epochs=1, batch_size=16)
    crossbeam.train(config, workdir, allow_change="batch_size")
    return workdir, earlier_indices, set(read_indices)


def test_new_batch_size_continues_at_the_first_unread_example(resized_run):
    _, earlier_indices, later_indices = resized_run
    assert len(earlier_indices) == 40
    assert later_indices == set(range(120)) - earlier_indices


def test_new_batch_size_is_recorded(resized_run):
    workdir, _, _ = resized_run
    description = describe_run(workdir)
    assert (description["step"], description["examples_consumed"]) == (10, 120)
    assert description["changes"] == [{"step": 5, "field": "batch_size", "old": 8, "new": 16}]


def test_devices_receive_each_example_once_across_batch_sizes(resized_run):
    workdir, _, _ = resized_run
    index_sums = [
        row["train/index"] * (8 if row["step"] <= 5 else 16) for row in read_metrics(workdir)
    ]
    assert sum(index_sums) == sum(range(120))


@pytest.fixture(scope="module")
def finished_workdir(tmp_path_factory, text):
    workdir = tmp_path_factory.mktemp("finished")
    crossbeam.train(make_tiny_config(text), workdir)
    return workdir


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"seed": 1}, "seed 0 -> 1"),
        ({"steps": 20}, "steps 12 -> 20"),
        ({"optimizer__lr": 0.5}, "optimizer.lr 0.01 -> 0.5"),
        ({"data__holdout": 0.2}, "data.train .*split"),
    ],
)
def test_change_to_training_is_rejected_before_any_write(
    finished_workdir, text, changes, expected_message
):
    expected_contents = read_directory_contents(finished_workdir)
    with pytest.raises(crossbeam.InputError, match=expected_message):
        crossbeam.train(make_tiny_config(text, **changes), finished_workdir)
    assert read_directory_contents(finished_workdir) == expected_contents


def test_resume_accepts_moved_data_and_mutable_settings(finished_workdir, text, tmp_path):
    moved_path = shutil.copy(text, tmp_path / "moved.txt")
    config = make_tiny_config(
        moved_path, log_every=5, checkpoint__every=2, mesh__fsdp=2, remat="full"
    )
    assert crossbeam.train(config, finished_workdir).step == 12


def test_resume_rejects_other_data_by_file_name(finished_workdir, tmp_path):
    other_path = tmp_path / "other.txt"
    other_path.write_text(generate_text(6000, seed=1))
    with pytest.raises(crossbeam.InputError, match=r"other\.txt is new"):
        crossbeam.train(make_tiny_config(other_path), finished_workdir)


def test_allow_change_cannot_change_weight_shapes(finished_workdir, text, tmp_path):
    workdir = shutil.copytree(finished_workdir, tmp_path / "run")
    config = make_tiny_config(text, model__width=32, steps=14)
    with pytest.raises(crossbeam.InputError, match="doesn't fit these settings"):
        crossbeam.train(config, workdir, allow_change="model,steps")


def test_new_optimizer_keeps_the_weights_and_the_step(finished_workdir, text, tmp_path):
    workdir = shutil.copytree(finished_workdir, tmp_path / "run")
    config = make_tiny_config(text, optimizer__name="sgd", optimizer__schedule="linear", steps=16)
    crossbeam.train(config, workdir, allow_change="optimizer,steps")
    rows = read_metrics(workdir)
    assert rows[12]["train/lr"] == pytest.approx(0.01 * 4 / 16)
    assert rows[12]["train/loss"] < rows[0]["train/loss"] - 1
    assert len(json.loads((workdir / "run.json").read_text())["changes"]) == 3


def test_explicit_checkpoint_keep_applies_until_it_is_set_again(tmp_path):
    for steps, changes, expected_count in (
        (6, {"checkpoint__keep": 50}, 6),
        (7, {}, 7),
        (8, {}, 8),
        (9, {"checkpoint__keep": 3}, 3),
    ):
        crossbeam.train(make_toy_config(steps=steps, checkpoint__every=1, **changes), tmp_path)
        description = describe_run(tmp_path)
        other_steps = set(description["checkpoints"]) - {description["best"]["step"]}
        assert len(other_steps) in (expected_count, expected_count - 1)


class Augmented(AugmentedWorkload):
    """The stored run of format 1 records this class name."""


FORMAT_1_SETTINGS = {"steps": 6, "batch_size": 16, "optimizer__name": "muon", "optimizer__ema": 0.9}


@pytest.fixture
def format_1_workdir(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "run")


def test_format_1_run_evaluates_to_its_stored_loss(format_1_workdir):
    run = crossbeam.load(format_1_workdir, config=make_toy_config(Augmented, **FORMAT_1_SETTINGS))
    expected = read_metrics(format_1_workdir)[-1]["eval/loss"]
    assert run.evaluate()["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_format_1_run_resumes_in_its_data_order(format_1_workdir):
    run = crossbeam.train(make_toy_config(Augmented, **FORMAT_1_SETTINGS), format_1_workdir)
    actual = [example["index"] for example in run.batch(6)]
    assert actual == [3, 8, 6, 16, 0, 6, 13, 18, 9, 7, 19, 8, 1, 12, 15, 2]


def get_buffer_addresses(state):
    arrays = jax.block_until_ready(jax.tree.leaves((state.weights, state.optimizer)))
    return {
        shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards
    }


def test_step_reuses_the_buffers_of_an_initial_and_of_a_restored_state(tmp_path, text, monkeypatch):
    is_reused = []
    run_step = StepRunner.run_step

    def run_step_and_compare_buffers(runner, state, batch):
        input_addresses = get_buffer_addresses(state)
        new_state, metrics = run_step(runner, state, batch)
        is_reused.append(get_buffer_addresses(new_state) == input_addresses)
        return new_state, metrics

    monkeypatch.setattr(StepRunner, "run_step", run_step_and_compare_buffers)
    for steps in 1, 2:
        config = make_tiny_config(
            text, steps=steps, model__width=128, optimizer__schedule="constant"
        )
        crossbeam.train(config, tmp_path)
    assert is_reused == [True, True]
