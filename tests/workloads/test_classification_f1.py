"""F1 is reported for each class, and as plain `f1` only if the positive class is known."""

import numpy as np
import pytest
from support.datasets import write_table
from support.tiny_configs import make_classifier_config, resolve_workload


@pytest.mark.parametrize(
    ("class_names", "positive", "expected_f1"),
    [
        (["ham", "spam"], "", None),
        (["ham", "spam"], "ham", 0.8),
        (["true", "untrue"], "", 0.8),
        (["0", "1"], "", 2 / 3),
    ],
)
def test_f1_requires_named_or_conventional_positive_class(
    tmp_path, class_names, positive, expected_f1
):
    config = make_classifier_config(write_table(tmp_path / "a.csv", enumerate(class_names)))
    if positive:
        config.data.positive = positive
    outputs = {"_label": np.array([0, 0, 0, 1]), "_predicted": np.array([0, 0, 1, 1])}
    scores = resolve_workload(config).summarize(outputs)
    expected = {
        f"f1/{class_names[0]}": 0.8,
        f"f1/{class_names[1]}": 2 / 3,
        "macro_f1": 11 / 15,
        "f1": expected_f1,
    }
    assert {name: scores.get(name) for name in expected} == pytest.approx(expected)
