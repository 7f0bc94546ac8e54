"""The labels, loss, metrics and predictions of a classification or regression head.

Array names end in their shape: B batch, C classes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from crossbeam.data.prefetch import prefetch
from crossbeam.data.tabular import label_columns, missing_labels
from crossbeam.data.tabular.label_columns import LabelCells
from crossbeam.data.tabular.label_schema import (
    CLASS_NAMES_ASSET,
    SCHEMA_ASSET,
    LabelConfig,
    LabelSchema,
    flatten_label_lists,
)
from crossbeam.interop.hf.pretrained_metadata import read_pretrained_metadata
from crossbeam.storage.assets import Assets
from crossbeam.workload import Batch, Terms
from crossbeam.workloads.parts import classification_metrics

if TYPE_CHECKING:
    import pandas as pd

# `Run.per_example` shows these for one class of a multi-label task, by `2 * label + prediction`.
MULTI_LABEL_OUTCOMES = ("rightly absent", "wrongly given", "missed", "found")
PREDICTION_BATCH_SIZE = 32


@dataclasses.dataclass
class ClassificationTask:
    """Interprets a model's outputs as one class, several classes, or a regression target.

    Attributes:
        config: The label settings.
        assets: The run's assets, which store the schema.
        infer_schema: Returns the training labels' schema. It is called only if none is stored.
    """

    config: LabelConfig
    assets: Assets
    infer_schema: Callable[[], LabelSchema]

    @functools.cached_property
    def schema(self) -> LabelSchema:
        """The run's schema. If `init_from` has the same classes, they keep its order."""
        if CLASS_NAMES_ASSET not in self.assets:
            class_names, *other_fields = self.infer_schema()
            pretrained_names = read_pretrained_metadata(self.assets).get("labels", [])
            class_names = label_columns.apply_inherited_order(pretrained_names, class_names)
            self.assets.write_json(CLASS_NAMES_ASSET, class_names)
            self.assets.write_json(SCHEMA_ASSET, other_fields)
        stored_fields = self.assets.read_json(SCHEMA_ASSET) or ()
        return LabelSchema(self.assets.read_json(CLASS_NAMES_ASSET), *stored_fields)

    @property
    def class_names(self) -> list[str]:
        """The name of each class. It is empty for a regression."""
        return self.schema.class_names

    @property
    def is_regression(self) -> bool:
        return not self.class_names

    @property
    def output_count(self) -> int:
        """The width of the model's last layer."""
        return 1 if self.is_regression else len(self.class_names)

    def should_restore_param(self, path: str) -> bool:
        """Returns False for the last layer of `init_from`, if its outputs mean something else."""
        if not path.startswith("classifier"):
            return True
        metadata = read_pretrained_metadata(self.assets)
        if not metadata:
            return True
        pretrained = LabelSchema(metadata["labels"], *(metadata.get("task") or ()))
        if not self.is_regression:
            return label_columns.are_same_classes(pretrained.class_names, self.class_names)
        has_same_scale = (pretrained.mean, pretrained.std) == (self.schema.mean, self.schema.std)
        return len(pretrained.class_names) <= 1 and has_same_scale

    def find_labelled_indices(self, cells: LabelCells) -> Sequence[int]:
        """Returns the indices of the cells that do not mark a missing class."""
        if self.is_regression:
            return range(len(cells))
        return missing_labels.find_labelled_indices(cells, self.class_names)

    def encode_labels(self, cells: LabelCells) -> np.ndarray:
        """Returns a regression target, a class index or a multi-hot row for each cell."""
        if self.is_regression:
            return np.array(label_columns.parse_quantities(cells), np.float32)
        if not self.schema.is_multi_label:
            return np.array(label_columns.get_class_indices(self.class_names, cells), np.int32)
        label_lists = label_columns.parse_label_lists(cells) or [[label] for _, label in cells]
        row_indices = np.repeat(range(len(cells)), list(map(len, label_lists)))
        class_indices = label_columns.get_class_indices(
            self.class_names, flatten_label_lists(cells, label_lists)
        )
        multi_hot = np.zeros((len(cells), len(self.class_names)), np.int32)
        multi_hot[row_indices, class_indices] = 1
        return multi_hot

    def unscale_outputs[Array: (np.ndarray, jax.Array)](self, outputs: Array) -> Array:
        """Returns a regression's `outputs` in the labels' units, and logits unchanged."""
        if self.is_regression:
            return outputs * self.schema.std + self.schema.mean
        return outputs

    def compute_terms(
        self, logits_BxC: jax.Array, labels: jax.Array, loss_B: jax.Array | None = None
    ) -> Terms:
        """Returns the loss, the accuracy, and the terms that `compute_metrics` needs.

        Args:
            logits_BxC: The model's outputs.
            labels: The result of `encode_labels`.
            loss_B: A replacement for the cross-entropy of a single-label task.
        """
        if self.is_regression:
            predictions_B = self.unscale_outputs(logits_BxC[:, 0])
            return {
                "loss": ((predictions_B - labels) / self.schema.std) ** 2,
                "_label": labels,
                "_predicted": predictions_B,
            }
        if self.schema.is_multi_label:
            outcomes = {
                f"_p({name})": 2 * labels[:, index] + (logits_BxC[:, index] > 0)
                for index, name in enumerate(self.class_names)
            }
            is_exact_match_B = ((logits_BxC > 0) == labels).all(-1)
            loss_B = optax.sigmoid_binary_cross_entropy(logits_BxC, labels).mean(-1)
            return {"loss": loss_B, "accuracy": is_exact_match_B} | outcomes
        if loss_B is None:
            loss_B = optax.softmax_cross_entropy_with_integer_labels(logits_BxC, labels)
        predictions_B = logits_BxC.argmax(-1)
        return {
            "loss": loss_B,
            "accuracy": predictions_B == labels,
            "_label": labels,
            "_predicted": predictions_B,
        }

    def get_class_names(self, term: str) -> Sequence[str]:
        """Returns the name of each value of a `term` of `compute_terms`, if it is categorical."""
        if not term.startswith("_"):
            return []
        return MULTI_LABEL_OUTCOMES if self.schema.is_multi_label else self.class_names

    def compute_metrics(self, values: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Returns F1 scores and correlations, from the `values` of each term for all examples."""
        if self.is_regression:
            return classification_metrics.compute_regression_metrics(
                values["_label"], values["_predicted"]
            )
        metrics = {}
        if self.schema.is_multi_label:
            outcomes = [values[f"_p({name})"] for name in self.class_names]
            counts = classification_metrics.count_multi_label_outcomes(outcomes)
        else:
            counts = classification_metrics.count_single_label_outcomes(
                values["_label"], values["_predicted"], len(self.class_names)
            )
            metrics["matthews"] = classification_metrics.compute_matthews_correlation(counts)
        positive_class = self.config.positive or label_columns.find_positive_class(self.class_names)
        return metrics | classification_metrics.compute_f1_metrics(
            counts, self.class_names, positive_class
        )

    def create_prediction_table(self, logits_BxC: np.ndarray) -> "pd.DataFrame":
        """Returns each example's predicted `label` and, unless it is a regression, `p(CLASS)`."""
        import pandas as pd  # Slow to import.
        from scipy.special import expit, softmax

        if self.is_regression:
            return pd.DataFrame({"label": self.unscale_outputs(logits_BxC[:, 0])})
        class_names = np.array(self.class_names)
        if self.schema.is_multi_label:
            probs_BxC = expit(logits_BxC)
            labels = [class_names[logits_C > 0].tolist() for logits_C in logits_BxC]
        else:
            probs_BxC = softmax(logits_BxC, -1)
            labels = class_names[logits_BxC.argmax(-1)]
        table = pd.DataFrame(probs_BxC, columns=[f"p({name})" for name in self.class_names])
        table.insert(0, "label", labels)
        return table

    def get_hf_config_entries(self) -> dict[str, Any]:
        """Returns the entries of config.json that name the classes and the problem type."""
        if self.is_regression:
            problem_type = "regression"
        elif self.schema.is_multi_label:
            problem_type = "multi_label_classification"
        else:
            problem_type = "single_label_classification"
        output_names = self.class_names or [self.config.column]
        return {
            "id2label": dict(enumerate(output_names)),
            "label2id": {name: index for index, name in enumerate(output_names)},
            "problem_type": problem_type,
        }

    def fold_label_scale(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Returns `weights` with a last layer whose outputs are in the labels' own units."""
        if not self.is_regression:
            return weights
        return weights | {
            "classifier/kernel": weights["classifier/kernel"] * self.schema.std,
            "classifier/bias": self.unscale_outputs(weights["classifier/bias"]),
        }


def compute_logits_in_batches[Input](
    compute_logits: Callable[[Batch], jax.Array],
    collate: Callable[[list[Input]], Batch],
    inputs: Sequence[Input],
    worker_count: int,
) -> np.ndarray:
    """Returns the logits of each of `inputs`, which `worker_count` threads collate in advance.

    The last batch repeats the last input, so that all batches have the same size.
    """
    batch_size = min(len(inputs), PREDICTION_BATCH_SIZE)

    def create_batch(start: int) -> Batch:
        last_index = len(inputs) - 1
        return collate([inputs[min(start + row, last_index)] for row in range(batch_size)])

    batches = prefetch(create_batch, range(0, len(inputs), batch_size), worker_count)
    return np.concatenate([np.asarray(compute_logits(batch)) for batch in batches])[: len(inputs)]
