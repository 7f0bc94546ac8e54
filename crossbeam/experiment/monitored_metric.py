"""The evaluation metric that selects the best checkpoint and drives early stopping."""

import dataclasses
import math
import re
from collections.abc import Collection

from crossbeam.config.component import ComponentConfig, from_setting
from crossbeam.errors import InputError, suggest_name
from crossbeam.storage.checkpoint.checkpoint_metadata import BestEvaluation, CheckpointMetadata
from crossbeam.workload import Workload


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitoredMetricConfig(ComponentConfig):
    """Overrides the workload's `metric` and `mode`."""

    name: str = from_setting("checkpoint.metric")
    mode: str = from_setting("checkpoint.mode")


class MonitoredMetric:
    """The name of the monitored metric, and the direction in which it improves.

    Attributes:
        name: The metric's name in metrics.jsonl, such as `eval/loss`.
        mode: `min` if lower is better, and `max` if higher is.
    """

    def __init__(
        self,
        config: MonitoredMetricConfig,
        workload: Workload,
        available_names: Collection[str] | None,
    ) -> None:
        """Resolves the name and the mode.

        Args:
            config: The user's choice.
            workload: Supplies the defaults.
            available_names: The metrics that evaluation produces, if they are known in advance.

        Raises:
            InputError: The metric isn't available, or its mode can't be inferred.
        """
        self.name = "eval/" + (config.name or workload.metric).removeprefix("eval/")
        if available_names:
            self.validate_available(available_names)
        self.mode = _infer_mode(self.name, workload) if config.mode == "auto" else config.mode
        if not self.mode:
            raise InputError(
                f"checkpoint.mode=auto can't infer whether a lower or a higher {self.name} is "
                "better; set checkpoint.mode=min or max"
            )
        self._sign = 1 if self.mode == "max" else -1

    def validate_available(self, available_names: Collection[str]) -> None:
        """Raises `InputError` unless the metric is among `available_names`."""
        if self.name not in available_names:
            raise InputError(
                f"checkpoint.metric: there is no {self.name}; "
                f"{suggest_name(self.name, available_names)}"
            )

    def meets_threshold(self, value: float, threshold: float) -> bool:
        """Returns whether `value` is at least as good as `threshold`. NaN never is."""
        return bool(self._sign * value >= self._sign * threshold)

    def update_best_evaluation(self, metadata: CheckpointMetadata) -> bool:
        """Returns whether the current step has the best value, and if so records it in `metadata`.

        Results on other data, or by another metric, aren't comparable. The step that was best by
        those is protected from pruning when it is replaced.
        """
        value = metadata.metrics_row[self.name]
        basis = [self.name, self.mode, metadata.eval_fingerprint]
        previous = metadata.best_evaluation
        best_value = -self._sign * math.inf
        if previous and previous["basis"] == basis:
            best_value = previous["value"]
        if not self._sign * value > self._sign * best_value:
            return False
        if previous and previous["basis"] != basis:
            metadata.protected_steps = [*metadata.protected_steps, previous["step"]]
        metadata.best_evaluation = BestEvaluation(
            step=metadata.step, metric=self.name, value=value, basis=basis
        )
        return True


def _infer_mode(name: str, workload: Workload) -> str:
    """Returns `min` or `max` for the metric `name`, or "" if neither is implied."""
    if name == workload.metric:
        return workload.mode
    return "min" if re.search("loss|bits_per_byte", name) else ""
