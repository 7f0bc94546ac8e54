"""`Run.batch` returns the examples that a step trained on."""

import numpy as np
import pytest
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config
from support.toy_workloads import RegressionWorkload, make_toy_config

import crossbeam


class NoisyIndexWorkload(RegressionWorkload):
    """Adds seeded noise to `index` in training, so the logged mean identifies the batch."""

    def transform(self, example, rng, training):
        noise = rng.random() if training else 0
        return example | {"index": np.float32(example["index"] + noise)}


def test_batch_follows_changes_of_batch_size_and_seed(tmp_path):
    crossbeam.train(make_toy_config(NoisyIndexWorkload, steps=3), tmp_path)
    config = make_toy_config(NoisyIndexWorkload, steps=6, batch_size=16, seed=1)
    run = crossbeam.train(config, tmp_path, allow_change="batch_size,seed")
    for row in read_metrics(tmp_path):
        batch = run.batch(row["step"])
        assert len(batch) == (8 if row["step"] <= 3 else 16)
        assert np.mean([example["index"] for example in batch]) == pytest.approx(row["train/index"])


@pytest.fixture(scope="module")
def two_file_run(tmp_path_factory):
    """A run that trained steps 1 and 2 on the file `a`, and steps 3 and 4 on the file `b`."""
    directory = tmp_path_factory.mktemp("two_files")
    for steps, letter in (2, "a"), (4, "b"):
        (directory / letter).write_text(letter * 500)
        config = make_tiny_config(directory / letter, steps=steps, optimizer__schedule="constant")
        run = crossbeam.train(config, directory / "run", allow_change="data.train")
    return run


@pytest.mark.parametrize(("step", "expected_letter"), [(2, "a"), (3, "b")])
def test_batch_follows_change_of_training_data(two_file_run, step, expected_letter):
    assert set("".join(two_file_run.batch(step, readable=True))) == {expected_letter}


def test_batch_rejects_training_file_edited_since_step(two_file_run):
    file = two_file_run.workdir.parent / "a"
    original_text = file.read_text()
    file.write_text("c" * 500)
    try:
        with pytest.raises(crossbeam.InputError, match="no longer what step 2 read"):
            crossbeam.load(two_file_run.workdir).batch(2)
    finally:
        file.write_text(original_text)
