"""The detection of training examples that change during a run or before its resume."""

import pytest
from PIL import Image
from support.tiny_configs import make_image_config
from support.toy_workloads import PointSource, RegressionWorkload, make_toy_config

import crossbeam


def test_resume_detects_one_changed_example_of_a_source_without_a_fingerprint(tmp_path):
    examples = [PointSource(500)[index] for index in range(500)]

    class UnfingerprintedSource:
        def __len__(self):
            return len(examples)

        def __getitem__(self, index):
            return examples[index]

    class CustomWorkload(RegressionWorkload):
        def train_data(self):
            return UnfingerprintedSource()

    crossbeam.train(make_toy_config(CustomWorkload, steps=1), tmp_path)
    examples[7] = examples[8]
    with pytest.raises(crossbeam.InputError, match="the examples differ"):
        crossbeam.train(make_toy_config(CustomWorkload, steps=2), tmp_path)


def test_read_detects_an_image_that_was_overwritten_after_loading(tmp_path):
    config = make_image_config("resnet", tmp_path, steps=5, data__holdout=0)
    run = crossbeam.train(config, tmp_path / "run")
    run.batch(1)
    Image.new("RGB", (9, 9)).save(tmp_path / "images/red/3.png")
    with pytest.raises(crossbeam.InputError, match="red/3.png has changed"):
        list(map(run.batch, range(1, 6)))
