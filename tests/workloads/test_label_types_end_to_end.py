"""A classifier's task follows from its label column, through training, prediction and export."""

import pytest
from support.datasets import write_table
from support.table_files import create_labelled_records, write_records
from support.tiny_configs import make_classifier_config, make_image_config, resolve_workload

import crossbeam
from crossbeam import InputError


@pytest.fixture(scope="module")
def regression_run(tmp_path_factory):
    """A run on labels near 500,000 for texts that start with "a", and near 800,000 for "b"."""
    directory = tmp_path_factory.mktemp("regression")
    rows = [(f"{'ab'[i % 2]} {i}", 500_000 + 300_000 * (i % 2) + i) for i in range(60)]
    config = make_classifier_config(write_table(directory / "a.csv", rows), steps=100)
    return crossbeam.train(config, directory / "run")


def test_regression_predicts_in_original_units(regression_run):
    predictions = regression_run.predict(["a 7", "b 8"])["label"].tolist()
    assert predictions == pytest.approx([500_000, 800_000], rel=0.1)


def test_regression_exports_in_original_units(regression_run, tmp_path):
    max_difference = regression_run.export("hf", tmp_path / "hf")
    assert max_difference < 10


def test_label_lists_train_multi_label_classifier(tmp_path):
    label_lists = [["a"], ["a", "b"], ["b", "a"], [], ["b"]] * 12
    records = [
        {"text": f"{4 * ''.join(sorted(labels)):_<8} {index}", "label": labels}
        for index, labels in enumerate(label_lists)
    ]
    path = write_records(tmp_path / "a.jsonl", records)
    config = make_classifier_config(path, steps=300, optimizer__lr=0.001, model__width=64)
    run = crossbeam.train(config, tmp_path / "run")
    predictions = run.predict(["abababab 1", "________ 3", "bbbb____ 4"])["label"].tolist()
    assert predictions == [["a", "b"], [], ["b"]]
    assert run.evaluate()["eval/f1/a"] == 1


def test_positive_class_setting_is_rejected_for_regression(tmp_path):
    path = write_records(tmp_path / "rows.csv", create_labelled_records([0.5, 1.5]))
    with pytest.raises(InputError, match="data.positive=1 has no effect"):
        resolve_workload(make_classifier_config(path, data__positive="1")).mixture()


def test_label_setting_is_rejected_for_class_directories(tmp_path):
    with pytest.raises(InputError, match="data.label=kind has no effect"):
        resolve_workload(make_image_config("resnet", tmp_path, data__label="kind")).mixture()
