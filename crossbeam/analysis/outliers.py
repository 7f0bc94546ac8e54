"""Keeps spikes and diverged runs from flattening a chart, and marks them at its edge instead."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A loss above this multiple of its typical level is a spike.
SPIKE_FACTOR = 3
# A run is unstable if its loss passed this multiple of an untrained model's.
UNSTABLE_FACTOR = 2
MARGIN_FRACTION = 0.06
MAX_LABELS = 5


def find_unstable_runs(tables: Sequence[pd.DataFrame]) -> list[int]:
    """Returns the indices of the runs whose training loss was far above an untrained model's.

    The runs must have the same task and starting point. The lowest of their peak losses then
    approximates the loss at the first step.
    """
    losses = [table.reindex(columns=["train/loss", "train/max_loss"]) for table in tables]
    peaks = pd.Series([loss.max().max() for loss in losses])
    if any(loss["train/loss"].min() <= 0 for loss in losses):  # A ratio would mean nothing.
        return []
    limit = UNSTABLE_FACTOR * peaks.min()
    return [index for index, loss in enumerate(losses) if loss["train/loss"].max() > limit]


def remove_spikes(values: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """Returns the finite `values` and `maxima` that are near the typical level of `values`."""
    values = values[np.isfinite(values)]
    if not values.size:
        return values
    # The first value counts as typical, since a loss starts far above most of its curve.
    level = max(values[0], np.quantile(values, 0.75, method="lower"))
    scale = max(abs(level), level - values.min()) or np.inf
    combined = np.concatenate([values, maxima])
    return combined[combined <= level + (SPIKE_FACTOR - 1) * scale]


def compute_limits(
    stable_values: Sequence[np.ndarray], outlier_values: Sequence[np.ndarray]
) -> tuple[float, float] | None:
    """Returns y limits that span all `stable_values`, and the `outlier_values` near them.

    With no finite stable value, they span `outlier_values`. With no finite value, returns None.
    """
    fitted = _concatenate_finite(stable_values)
    optional = _concatenate_finite(outlier_values)
    if not fitted.size:
        fitted = optional
    if not fitted.size:
        return None
    tolerance = _compute_span(fitted) / 2
    is_near = (optional >= fitted.min() - tolerance) & (optional <= fitted.max() + tolerance)
    fitted = np.concatenate([fitted, optional[is_near]])
    margin = MARGIN_FRACTION * _compute_span(fitted)
    return float(fitted.min() - margin), float(fitted.max() + margin)


def _concatenate_finite(arrays: Sequence[np.ndarray]) -> np.ndarray:
    values = np.concatenate([np.zeros(0), *arrays])
    return values[np.isfinite(values)]


def _compute_span(values: np.ndarray) -> float:
    """Returns the range of `values`, or a positive substitute if they are all equal."""
    return float(np.ptp(values) or abs(values[0]) or 1)


class EdgeMarker:
    """Marks events on the top and bottom edges of a chart whose y limits are final."""

    def __init__(self, chart: "Axes") -> None:
        self.chart = chart
        self.label_count = 0

    def mark_clipped_values(self, x: np.ndarray, y: np.ndarray, color: str, note: str) -> None:
        """Marks the points outside the y limits, and labels the highest one, or adds `note`."""
        bottom, top = self.chart.get_ylim()
        self._draw_markers(x[y < bottom], 0, "v", color)
        self._draw_markers(x[y > top], 1, "^", color)
        if (y > top).any():
            peak = np.nanmax(y)
            peak_label = f"max {peak:.6g}" if peak < 1e6 else f"max {peak:.2g}"
            self._add_label(f"{note}, {peak_label}" if note else peak_label, color)
        elif note:
            self._add_label(note, color)

    def mark_skipped_steps(self, x: np.ndarray, color: str) -> None:
        """Draws a cross on the bottom edge at each of `x`."""
        self._draw_markers(x, 0, "x", color)

    def _draw_markers(self, x: np.ndarray, height: float, marker: str, color: str) -> None:
        """Draws markers at `height`, which is 0 for the bottom edge and 1 for the top."""
        if x.size:
            self.chart.scatter(
                x,
                np.full(x.shape, height),
                s=18,
                marker=marker,
                color=color,
                linewidths=1,
                clip_on=False,
                zorder=3,
                transform=self.chart.get_xaxis_transform(),
            )

    def _add_label(self, text: str, color: str) -> None:
        if self.label_count < MAX_LABELS:
            self.chart.text(
                0.99,
                0.95 - 0.07 * self.label_count,
                text,
                color=color,
                size=8,
                horizontalalignment="right",
                verticalalignment="top",
                parse_math=False,
                bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1},
                transform=self.chart.transAxes,
                in_layout=False,
            )
        self.label_count += 1
