"""A source with no fingerprint is verified example by example, as a resumed run reads it."""

import numpy as np
import pytest
from flax import nnx

import crossbeam
from crossbeam.data import sources


class LabelFileSource:
    """A source with no fingerprint, whose labels are in a .npy file."""

    def __init__(self, path):
        self.labels = np.load(path)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"x": np.float32([index]), "y": self.labels[index]}


class LinearWorkload(crossbeam.Workload):
    def model(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def train_data(self):
        return LabelFileSource(self.config.data.train)

    def loss(self, model, batch):
        return {"loss": (model(batch["x"])[:, 0] - batch["y"]) ** 2}


def test_resume_with_edited_example_requires_allow_change(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PROBE_SECONDS", 0)
    labels = np.zeros(64, np.float32)
    np.save(tmp_path / "labels.npy", labels)
    config = crossbeam.Config(LinearWorkload, steps=2, batch_size=32)
    config.data.train = str(tmp_path / "labels.npy")
    config.optimizer.schedule = "constant"
    crossbeam.train(config, tmp_path / "run")

    labels[1] = 1  # The fingerprint samples only the examples 0, 4, 8 and so on.
    np.save(tmp_path / "labels.npy", labels)
    config.steps = 4
    message = "example 1 of the training source LabelFileSource has changed"
    with pytest.raises(crossbeam.InputError, match=message):
        crossbeam.train(config, tmp_path / "run")
    assert crossbeam.train(config, tmp_path / "run", allow_change="data.train").step == 4
