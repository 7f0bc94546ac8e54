"""A number that marks a missing label is not a class, in any classification workload."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support.table_files import create_labelled_records, load_training_labels, write_records
from support.tiny_configs import (
    make_classifier_config,
    make_image_config,
    make_table_config,
    resolve_workload,
)

from crossbeam import InputError


def write_labels_and_make_config(path, labels, **changes):
    write_records(path, create_labelled_records(labels))
    return make_classifier_config(path, data__holdout=0, **changes)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1, -1, 2], ["0", "1", "2"]),
        ([0.0, 1.0, -1.0, 2.0], ["0", "1", "2"]),
        ([1, -1, 2], ["1", "2"]),
        ([0, -100, 1], ["0", "1"]),
        ([-1, -999, 1], ["-1", "1"]),
        (["bad", "-1", "good"], ["bad", "good"]),
        ([-1, 1], ["-1", "1"]),
        ([-1, 0, 1], ["-1", "0", "1"]),
        ([-2, -1, 0, 1, 2], ["-2", "-1", "0", "1", "2"]),
    ],
    ids=str,
)
def test_negative_label_is_a_class_only_on_a_signed_scale(tmp_path, suffix, labels, expected):
    config = write_labels_and_make_config(tmp_path / f"rows.{suffix}", labels)
    assert load_training_labels(config) == (expected, expected * 5)


@pytest.mark.parametrize(("task", "warning_count"), [("auto", 1), ("classes", 0)])
def test_ambiguous_minus_one_logs_warning(tmp_path, caplog, task, warning_count):
    config = write_labels_and_make_config(tmp_path / "rows.csv", [-1, 0, 1], data__task=task)
    load_training_labels(config)
    assert caplog.text.count("-1, 0 and 1 are read as three classes") == warning_count


def test_missing_label_count_is_logged(tmp_path, caplog):
    load_training_labels(write_labels_and_make_config(tmp_path / "rows.csv", [0, 1, -1, 2]))
    assert "5 of 20 examples have a missing label" in caplog.text


def test_task_classes_makes_marker_a_class(tmp_path):
    path = tmp_path / "rows.csv"
    config = write_labels_and_make_config(path, [0, 1, -1, 2], data__task="classes")
    class_names, _ = load_training_labels(config)
    assert class_names == ["-1", "0", "1", "2"]


def test_minus_one_is_missing_in_binary_class_label_column(tmp_path):
    features = {"label": {"names": ["negative", "positive"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist(create_labelled_records([0, -1, 1]), metadata=metadata)
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    config = make_classifier_config(tmp_path / "rows.parquet", data__holdout=0)
    assert load_training_labels(config) == (["0", "1"], ["0", "1"] * 5)


@pytest.mark.parametrize("null_label", [None, "", float("nan"), "NULL", "NA", "<NA>", "\\N"])
def test_null_label_is_rejected_with_line_number(tmp_path, null_label):
    records = create_labelled_records(["bad", "good", null_label])
    path = write_records(tmp_path / "rows.jsonl", records)
    with pytest.raises(InputError, match="line 3"):
        load_training_labels(make_classifier_config(path))


def test_marker_among_quantities_is_rejected(tmp_path):
    scores = [index / 10 for index in range(30)]
    path = write_records(tmp_path / "rows.csv", create_labelled_records([*scores, -1.0]))
    with pytest.raises(InputError, match="line 32.*missing value.*data.task=regression"):
        resolve_workload(make_classifier_config(path)).mixture()


def test_multiple_choice_skips_missing_labels(tmp_path):
    records = [record | {"a": "x", "b": "y"} for record in create_labelled_records([0, -1, 1])]
    path = write_records(tmp_path / "choices.csv", records)
    config = make_table_config(
        "bert_choice", tmp_path, data__train=str(path), data__text="text,a,b", data__holdout=0
    )
    assert load_training_labels(config) == (["0", "1"], ["0", "1"] * 5)


def test_image_classification_skips_missing_labels(tmp_path):
    path = tmp_path / "images.npz"
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 4), dtype=np.uint8)
    np.savez(path, images=pixels, labels=[0, 1, -1, 2] * 2)
    config = make_image_config("resnet", tmp_path, data__train=str(path), data__holdout=0)
    assert load_training_labels(config) == (["0", "1", "2"], ["0", "1", "2"] * 2)
