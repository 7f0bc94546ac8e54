"""A run that combines experts, document masks, windows and GQA, and a check against its metrics."""

import pytest

from support.runs import read_metrics

MOE_SETTINGS = {
    "steps": 6,
    "batch_size": 24,
    "data__seq_len": 24,
    "data__document_mask": True,
    "model__width": 24,
    "model__heads": 12,
    "model__kv_heads": 2,
    "model__experts": 6,
    "model__shared_experts": 1,
    "model__window": 9,
    "model__balance": "bias",
    "model__init": "gpt2",
    "optimizer__schedule": "constant",
    "optimizer__lr": 0.003,
}
COMPARED_METRICS = {"train/loss", "eval/loss", "train/expert_load/layer_1/max"}


def write_documents(path, text):
    """Splits the file `text` into short documents, writes them as a CSV file, and returns `path`."""
    path.write_text("text\n" + text.read_text().replace("fox ", "fox\n"))
    return path


def assert_same_metrics(workdir, reference_workdir):
    """Compares the last rows of two runs, as many as the shorter one has."""
    actual_rows = reversed(read_metrics(workdir))
    expected_rows = reversed(read_metrics(reference_workdir))
    for actual, expected in zip(actual_rows, expected_rows, strict=False):
        for name in COMPARED_METRICS & set(expected):
            assert actual[name] == pytest.approx(expected[name], abs=1e-4), (name, actual["step"])
