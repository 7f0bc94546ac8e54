"""Fits a power law of loss against training compute, over a sweep of model sizes."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from crossbeam.analysis import figures
from crossbeam.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_POINTS_FOR_FLOOR = 5  # Fewer distinct budgets can't determine a third parameter.
FLOOR_CANDIDATE_COUNT = 500


class ScalingLaw(NamedTuple):
    """The law `loss = floor + factor * flops ** -exponent`. Call it to predict a loss.

    Attributes:
        floor: The irreducible loss, which is 0 if there were too few points to fit it.
        factor: The coefficient of the power law.
        exponent: The exponent of the power law, which is positive.
        flops: The training FLOPs of the points that it was fitted to.
        losses: The losses of those points.
    """

    floor: float
    factor: float
    exponent: float
    flops: np.ndarray
    losses: np.ndarray

    def __call__(self, flops: ArrayLike) -> np.ndarray:
        """Returns the predicted loss for each budget in `flops`."""
        return self.floor + self.factor * np.asarray(flops, float) ** -self.exponent

    def __repr__(self) -> str:
        floor_term = f"{self.floor:.3g} + " if self.floor else ""
        return f"loss = {floor_term}{self.factor:.4g} x FLOPs^{-self.exponent:.3g}"

    def plot(self) -> "Figure":
        """Returns a figure of the points and the law, extrapolated to 4x the largest budget."""
        figure = figures.create_figure(5.5, 3.6)
        chart = figure.add_subplot(xscale="log", ylabel="loss")
        budgets = np.geomspace(self.flops.min() / 2, self.flops.max() * 4)
        chart.plot(budgets, self(budgets), "--", color="grey")
        chart.plot(self.flops, self.losses, "o")
        figures.style_chart(chart, repr(self), "FLOPs")
        return figure


def fit_scaling_law(flops: ArrayLike, losses: ArrayLike) -> ScalingLaw:
    """Returns the law that fits the Pareto frontier of the runs with these FLOPs and losses.

    Non-finite and non-positive values are ignored. The floor is found by grid search, and only if
    the frontier has at least `MIN_POINTS_FOR_FLOOR` distinct budgets.

    >>> fit_scaling_law([1e12, 1e14, 1e16], [4.0, 2.0, 1.0])
    loss = 256 x FLOPs^-0.151

    Raises:
        InputError: The frontier has fewer than two distinct budgets.
    """
    flops, losses = _select_pareto_frontier(np.asarray(flops, float), np.asarray(losses, float))
    budget_count = len(set(flops))
    if budget_count < 2:
        raise InputError("a scaling law needs finished runs in which more FLOPs gave a lower loss")
    floors = np.zeros(1)
    if budget_count >= MIN_POINTS_FOR_FLOOR:
        floors = np.linspace(0, losses.min(), FLOOR_CANDIDATE_COUNT, endpoint=False)
    laws = []
    for floor in floors:
        slope, intercept = np.polyfit(np.log(flops), np.log(losses - floor), 1)
        laws.append(
            ScalingLaw(float(floor), float(np.exp(intercept)), float(-slope), flops, losses)
        )
    return min(laws, key=lambda law: float(np.square(law(flops) - losses).sum()))


def _select_pareto_frontier(flops: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drops each run that is invalid, or that has a higher loss than one with no more FLOPs."""
    is_valid = np.isfinite(flops * losses) & (flops > 0) & (losses > 0)
    flops = flops[is_valid]
    losses = losses[is_valid]
    is_dominated = ((flops[:, None] >= flops) & (losses[:, None] > losses)).any(axis=1)
    return flops[~is_dominated], losses[~is_dominated]
