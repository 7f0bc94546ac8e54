"""Interpreting a label column as classes or as quantities."""

import numpy as np
import pytest
from support.datasets import write_table
from support.tiny_configs import make_classifier_config, resolve_workload

from crossbeam import InputError
from crossbeam.data.tabular import label_columns

LARGE_INTEGERS = list(range(891_253, 891_253 + 70 * 30, 70))


def create_cells(*labels):
    return [(f"row {index}", label) for index, label in enumerate(labels)]


def load_example_labels(directory, labels):
    """Writes a CSV file with `labels`, and returns the label of each training example."""
    path = write_table(directory / "a.csv", enumerate(labels))
    (source,) = resolve_workload(make_classifier_config(path, data__holdout=0)).mixture()
    return [example["label"] for example in source]


def test_numeric_classes_are_merged_and_sorted_by_value():
    assert label_columns.find_class_names(create_cells("10", 2, "2.0", 10.0)) == ["2", "10"]


def test_class_is_named_by_its_most_frequent_spelling():
    cells = create_cells("Yes", "no", " yes", "Yes")
    assert label_columns.find_class_names(cells) == ["no", "Yes"]


def test_fraction_with_decimal_comma_is_a_quantity():
    assert label_columns.are_quantities(create_cells("0,5", "1"))
    assert label_columns.parse_quantities(create_cells("0,5", 2)) == [0.5, 2]


@pytest.mark.parametrize(
    ("label", "message"),
    [("maybe", "row 1: the label 'maybe' is not"), (" ", "row 1 has an empty"), (None, "empty")],
)
def test_unknown_or_empty_label_is_rejected_with_location(label, message):
    with pytest.raises(InputError, match=message):
        label_columns.get_class_indices(["no", "yes"], create_cells("NO", label))


@pytest.mark.parametrize("labels", [(0, 1, "about 1"), ("yes", "no", "#N/A")], ids=str)
def test_outlier_label_is_rejected_with_location(labels):
    with pytest.raises(InputError, match="row 2.*data.task=classes"):
        label_columns.validate_no_outliers(create_cells(*labels))


def test_ambiguous_comma_is_rejected_with_both_values():
    with pytest.raises(InputError, match="row 0.*could be 1234 or 1.234"):
        label_columns.parse_quantities(create_cells("1,234"))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["4,722", "0,5", "1,003"], [4.722, 0.5, 1.003]),
        (["1,003", "1,200.50", "7"], [1003, 1200.5, 7]),
        (["1.003", "1.200,50 €", "1 000"], [1003, 1200.5, 1000]),
        (["$331.24", "-$1.50", "($2)", "$1,000"], [331.24, -1.5, -2, 1000]),
        (["12.5%", "3 %"], [0.125, 0.03]),
        (LARGE_INTEGERS, LARGE_INTEGERS),
    ],
)
def test_formatted_amounts_become_regression_targets(tmp_path, labels, expected):
    np.testing.assert_allclose(load_example_labels(tmp_path, labels), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["4,722", "1,003"], "could be 4722 or 4.722"),
        (["1,5", "2.5"], "one decimal mark"),
        (list(range(18, 80)) * 3, "data.task"),
    ],
)
def test_ambiguous_numeric_column_is_rejected(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        load_example_labels(tmp_path, labels)
