"""Comparisons that group runs by seed, and the scaling law that is fitted to the groups."""

import numpy as np
import pytest
from support.tiny_configs import make_tiny_config

import crossbeam
from crossbeam.analysis import scaling_law


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def seed_losses(study_directory, text):
    """The final evaluation losses of two runs that differ only in their seed."""
    runs = [
        crossbeam.train(make_tiny_config(text, seed=seed), study_directory / f"seed={seed}")
        for seed in (0, 1)
    ]
    return [run.evaluate()["eval/loss"] for run in runs]


@pytest.fixture(scope="module")
def comparison(study_directory, seed_losses, text):
    """Compares the runs of `seed_losses` and one smaller run."""
    crossbeam.train(make_tiny_config(text, steps=3, model__width=8), study_directory / "small")
    return crossbeam.compare(study_directory)


def test_runs_that_differ_in_seed_form_one_group(comparison):
    assert len(comparison.table) == 3
    assert comparison.groups["seeds"].tolist() == [2, 1]


def test_group_has_the_mean_and_standard_deviation_of_its_seeds(comparison, seed_losses):
    group = comparison.groups.iloc[0]
    assert group["final eval/loss"] == pytest.approx(np.mean(seed_losses), rel=1e-3)
    assert group["final eval/loss spread"] == pytest.approx(np.std(seed_losses, ddof=1), rel=1e-3)


def test_scaling_law_passes_through_the_group_mean(comparison, seed_losses):
    flops = comparison.groups.iloc[0]["flops used"]
    assert comparison.scaling_law()(flops) == pytest.approx(np.mean(seed_losses), rel=1e-4)


def test_report_plots_the_curves_and_the_scaling_law(comparison, tmp_path):
    comparison.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<svg") == 2


def test_scaling_law_fit_ignores_dominated_and_diverged_runs():
    flops = np.geomspace(1e15, 1e20, 7)
    losses = 1.7 + 900 * flops**-0.16
    law = scaling_law.fit_scaling_law([*flops, 1e18, 1e19], [*losses, 9.0, np.nan])
    assert (law.floor, law.exponent) == pytest.approx((1.7, 0.16), rel=0.02)
    assert len(law.flops) == 7
