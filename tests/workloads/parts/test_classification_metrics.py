"""Classification metrics, against scikit-learn."""

import numpy as np
import pytest
from support.tiny_configs import make_table_config, resolve_workload


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [2, 4])
def test_f1_and_matthews_match_scikit_learn(tmp_path, class_count):
    from sklearn import metrics

    workload = resolve_workload(make_table_config("bert_classify", tmp_path))
    workload.assets.write_json("labels.json", list(map(str, range(class_count))))
    labels, predictions = np.random.default_rng(0).integers(class_count, size=(2, 200))
    predictions[:80] = labels[:80]

    expected = {
        "macro_f1": metrics.f1_score(labels, predictions, average="macro"),
        "matthews": metrics.matthews_corrcoef(labels, predictions),
    }
    for index, score in enumerate(metrics.f1_score(labels, predictions, average=None)):
        expected[f"f1/{index}"] = score
    if class_count == 2:
        expected["f1"] = metrics.f1_score(labels, predictions)
    actual = workload.summarize({"_label": labels, "_predicted": predictions})
    assert actual == pytest.approx(expected)
