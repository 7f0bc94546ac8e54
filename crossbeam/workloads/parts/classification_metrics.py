"""Classification and regression metrics that are not means over examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data.tabular import label_columns

MAX_LOGGED_CLASSES = 100  # With more classes, only the macro-averaged F1 is logged.


class ClassCounts(NamedTuple):
    """For each class, the number or fraction of examples with that label, prediction, or both."""

    actual: np.ndarray
    predicted: np.ndarray
    correct: np.ndarray


def count_single_label_outcomes(
    labels: np.ndarray, predictions: np.ndarray, class_count: int
) -> ClassCounts:
    """Returns the fractions of examples that have, predict and correctly predict each class."""

    def compute_fractions(class_indices: np.ndarray) -> np.ndarray:
        return np.bincount(class_indices.astype(int), minlength=class_count) / len(labels)

    return ClassCounts(
        actual=compute_fractions(labels),
        predicted=compute_fractions(predictions),
        correct=compute_fractions(labels[labels == predictions]),
    )


def count_multi_label_outcomes(outcomes: Sequence[np.ndarray]) -> ClassCounts:
    """Returns each class's counts, from its `2 * label + prediction` for each example."""
    counts = np.array([np.bincount(codes.astype(int), minlength=4) for codes in outcomes])
    _, false_positives, false_negatives, true_positives = counts.T
    return ClassCounts(
        actual=false_negatives + true_positives,
        predicted=false_positives + true_positives,
        correct=true_positives,
    )


def compute_f1_metrics(
    counts: ClassCounts, class_names: Sequence[str], positive_class: str | None
) -> dict[str, float]:
    """Returns `macro_f1`, `f1` if there is a `positive_class`, and `f1/CLASS` for each class.

    The macro average includes only the classes that occur as a label or as a prediction.
    """
    totals = counts.actual + counts.predicted
    scores = 2 * counts.correct / np.maximum(totals, 1e-30)
    occurs = totals > 0
    metrics = {"macro_f1": float(scores[occurs].mean()) if occurs.any() else 0.0}
    if positive_class:
        (index,) = label_columns.get_class_indices(class_names, [("data.positive", positive_class)])
        metrics["f1"] = float(scores[index])
    if len(class_names) <= MAX_LOGGED_CLASSES:
        for name, score in zip(class_names, scores.tolist(), strict=True):
            metrics[f"f1/{name}"] = score
    return metrics


def compute_matthews_correlation(fractions: ClassCounts) -> float:
    """Returns the multiclass Matthews correlation, or 0 if labels or predictions are constant."""
    actual, predicted, correct = fractions
    denominator = abs(float((1 - actual @ actual) * (1 - predicted @ predicted))) ** 0.5
    if denominator <= 1e-7:
        return 0.0
    return float((correct.sum() - actual @ predicted) / denominator)


def compute_regression_metrics(labels: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Returns `pearson`, which is 0 if labels or predictions are constant, and `rmse`."""
    pearson = 0.0
    if labels.std() and predictions.std():
        pearson = float(np.corrcoef(labels, predictions)[0, 1])
    return {"pearson": pearson, "rmse": float(np.sqrt(np.mean((labels - predictions) ** 2)))}
