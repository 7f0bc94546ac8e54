"""Infers from a label column whether the task is single-label, multi-label or a regression."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.data.tabular import label_columns, missing_labels
from crossbeam.data.tabular.label_columns import LabelCells
from crossbeam.errors import InputError

CLASS_NAMES_ASSET = "labels.json"
SCHEMA_ASSET = "task.json"  # The fields of `LabelSchema` that follow the class names.

# Fine-tuning can't move a model's outputs far or precisely, so other targets are standardized.
MAX_UNSCALED_MAGNITUDE = 10
MIN_UNSCALED_STD = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelConfig(ComponentConfig):
    """The settings that say how to interpret a label column."""

    column: str = from_setting("data.label")
    task: str = from_setting("data.task")
    positive: str = from_setting("data.positive")


class LabelSchema(NamedTuple):
    """The meaning of a model's outputs. Runs store these fields by position.

    Attributes:
        class_names: The name of each class. It is empty for a regression.
        is_multi_label: Whether an example may have any number of classes.
        mean: In a regression, the model predicts `(label - mean) / std`.
        std: See `mean`.
    """

    class_names: list[str]
    is_multi_label: bool = False
    mean: float = 0.0
    std: float = 1.0


def infer_label_schema(
    cells: LabelCells, config: LabelConfig, is_class_label: bool = False
) -> LabelSchema:
    """Returns the schema of the training labels in `cells`.

    Args:
        cells: The location and value of each label.
        config: The label settings.
        is_class_label: Whether the file declares the column as a Hugging Face `ClassLabel`.
    """
    if config.task == "regression":
        return _create_regression_schema(cells)
    labelled = remove_missing_labels(cells, config, is_class_label)
    label_lists = label_columns.parse_label_lists(labelled)
    if label_lists is not None:
        labelled = flatten_label_lists(labelled, label_lists)
        labelled = remove_missing_labels(labelled, config, is_class_label)
    elif config.task == "auto" and label_columns.are_quantities(labelled):
        missing_labels.validate_no_marked_quantities(cells, missing_labels.find_markers(cells))
        if config.positive:
            raise InputError(
                f"data.positive={config.positive} has no effect: the labels are quantities; "
                "remove the setting, or set data.task=classes"
            )
        return _create_regression_schema(cells)
    if config.task == "auto":
        validate_inferred_classes(labelled)
    class_names = label_columns.find_class_names(labelled)
    return LabelSchema(class_names, is_multi_label=label_lists is not None)


def remove_missing_labels(
    cells: LabelCells, config: LabelConfig, is_class_label: bool = False
) -> LabelCells:
    """Returns `cells` without the markers of a missing label, unless every value is a class."""
    if config.task == "classes" and not is_class_label:
        return cells
    return missing_labels.remove_markers(cells, missing_labels.find_markers(cells, is_class_label))


def flatten_label_lists(cells: LabelCells, label_lists: Sequence[Sequence[object]]) -> LabelCells:
    """Returns a cell for each label in `label_lists`, which has a list for each of `cells`."""
    rows = zip(cells, label_lists, strict=True)
    return [(location, label) for (location, _), labels in rows for label in labels]


def validate_inferred_classes(cells: LabelCells) -> None:
    """Rejects outliers, and warns of a class that may be a marker, under `data.task=auto`."""
    label_columns.validate_no_outliers(cells)
    missing_labels.warn_if_ambiguous(label_columns.find_class_names(cells))


def _create_regression_schema(cells: LabelCells) -> LabelSchema:
    values = np.array(label_columns.parse_quantities(cells))
    if np.abs(values).max() <= MAX_UNSCALED_MAGNITUDE and values.std() >= MIN_UNSCALED_STD:
        return LabelSchema([])
    return LabelSchema([], mean=float(values.mean()), std=float(values.std()) or 1.0)
