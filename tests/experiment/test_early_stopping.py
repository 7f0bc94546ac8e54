"""`stop.floor` and `stop.target`."""

import pytest
from support.toy_workloads import make_toy_config

import crossbeam
from crossbeam.cluster.unit_status import describe_units
from crossbeam.experiment.early_stopping import EarlyStoppingConfig


@pytest.fixture
def failed_workdir(tmp_path):
    """A run whose evaluation at step 5 was worse than `stop.floor`."""
    with pytest.raises(crossbeam.Error):
        crossbeam.train(make_toy_config(eval_every=5, stop__floor=0.1), tmp_path)
    return tmp_path


def test_metric_worse_than_stop_floor_is_reported_as_a_divergence(failed_workdir):
    assert "diverged at step 5" in describe_units(failed_workdir)[0]["reason"]
    assert "diverged at step 5" in repr(crossbeam.compare(failed_workdir))


def test_resume_without_the_floor_clears_the_divergence(failed_workdir):
    crossbeam.train(make_toy_config(eval_every=5), failed_workdir)
    assert describe_units(failed_workdir)[0]["reason"] == ""
    assert "diverged" not in repr(crossbeam.compare(failed_workdir))


@pytest.mark.parametrize("threshold", ["target", "floor"])
def test_threshold_requires_eval_data(threshold):
    with pytest.raises(crossbeam.InputError, match=f"need evaluation data.*stop.{threshold}=0.5"):
        EarlyStoppingConfig(has_eval_data=False, **{threshold: 0.5})
