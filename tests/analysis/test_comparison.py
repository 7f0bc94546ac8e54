"""`crossbeam.compare`. tests/integration/test_analysis_commands.py covers the HTML report."""

import json
import shutil

import pytest
from support.runs import read_metrics
from support.toy_workloads import make_toy_config

import crossbeam

# It is neither valid HTML text nor valid Matplotlib math, unless it is escaped.
MARKUP_NAME = "<img src=x onerror=alert(1)>$^$"
MARKUP_SETTING = "</td><script>"


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    crossbeam.train(make_toy_config(eval_every=5), directory / "plain")
    config = make_toy_config(eval_every=5, seed=1, data__text=MARKUP_SETTING)
    crossbeam.train(config, directory / MARKUP_NAME)
    return directory


def test_table_has_row_per_run_and_starts_with_differing_settings(sweep_directory):
    table = crossbeam.compare(sweep_directory).table
    assert list(table.index) == [MARKUP_NAME, "plain"]
    assert list(table)[:3] == ["seed", "data.text", "step"]


def test_table_has_best_and_final_metrics(sweep_directory):
    results = crossbeam.compare(sweep_directory).table.loc["plain"]
    rows = read_metrics(sweep_directory / "plain")
    assert results["final train/loss"] == rows[-1]["train/loss"]
    assert results["best eval/loss"] == min(row["eval/loss"] for row in rows if "eval/loss" in row)


def test_plot_renders_as_png_in_notebook(sweep_directory):
    assert crossbeam.compare(sweep_directory).plot()._repr_png_().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def long_curve(sweep_directory, tmp_path_factory):
    """The plotted line of a log with 50,000 rows, one spike, and a partial last line."""
    workdir = shutil.copytree(sweep_directory / "plain", tmp_path_factory.mktemp("long") / "run")
    losses = {step: 1 / step for step in range(1, 50_001)} | {12_345: 9}
    lines = [json.dumps({"step": step, "train/loss": loss}) for step, loss in losses.items()]
    (workdir / "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 500')
    shutil.copy(workdir / "metrics.jsonl", workdir / "backup/metrics")
    return crossbeam.compare(workdir).plot().axes[0].lines[0]


def test_downsampled_curve_keeps_spike(long_curve):
    assert len(long_curve.get_xdata()) < 500
    assert (12_345, 9) in zip(*long_curve.get_data(), strict=True)


def test_partial_last_line_is_ignored(long_curve):
    assert long_curve.get_xdata()[-1] == 50_000
