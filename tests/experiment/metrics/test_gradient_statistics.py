"""The per-layer norms that `log_norms` reports, against NumPy on the saved weights."""

import numpy as np
import pytest
from support.runs import read_metrics
from support.tiny_configs import make_tiny_config

import crossbeam


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    config = make_tiny_config(text, steps=2, log_norms=True, checkpoint__every=1)
    return crossbeam.train(config, tmp_path_factory.mktemp("norms"))


@pytest.fixture(scope="module")
def last_row(run):
    return read_metrics(run.workdir)[-1]


def test_update_norm_of_a_layer_is_that_of_its_weight_change(run, last_row):
    previous_weights = crossbeam.load(run.workdir, 1).weights
    updates = [
        np.ravel(run.weights[path][1] - weight[1])
        for path, weight in previous_weights.items()
        if path.startswith("stack/")
    ]
    expected = np.linalg.norm(np.concatenate(updates))
    assert last_row["train/update_norm/layer_1"] == pytest.approx(expected, rel=1e-4)


def test_weight_outside_the_layers_is_reported_by_module(run, last_row):
    expected = np.linalg.norm(run.weights["tokens/embedding"])
    assert last_row["train/weight_norm/tokens"] == pytest.approx(expected, rel=1e-4)


def test_gradient_norms_combine_to_the_global_norm(last_row):
    norms = [value for name, value in last_row.items() if name.startswith("train/grad_norm/")]
    assert np.linalg.norm(norms) == pytest.approx(last_row["train/grad_norm"], rel=1e-4)
