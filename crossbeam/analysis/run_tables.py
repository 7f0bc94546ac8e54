"""Formats a `Run`'s per-example scores and its notebook summary."""

import html
from typing import TYPE_CHECKING

import numpy as np
from etils import epath

from crossbeam.experiment.evaluation import Scores, is_text
from crossbeam.storage.checkpoint.checkpoint_metadata import CheckpointMetadata
from crossbeam.workload import Source, Workload

if TYPE_CHECKING:
    import pandas as pd


def format_text_scores(workload: Workload, source: Source, scores: Scores) -> dict[str, list[str]]:
    """Returns, for each text metric, an `example: text` line for each example that has any text."""
    lines = {}
    for name, (totals, _) in scores.items():
        if is_text(totals):
            lines[f"eval/{name}"] = [
                f"{workload.readable(source[index])}: {text}"
                for index, text in enumerate(totals)
                if text
            ]
    return lines


def create_example_table(workload: Workload, source: Source, scores: Scores) -> "pd.DataFrame":
    """Returns the table that `Run.per_example` describes."""
    import pandas as pd  # Slow to import.

    table = pd.DataFrame({name: _compute_means(*score) for name, score in scores.items()})
    for name, (totals, weights) in scores.items():
        if class_names := workload.get_class_names(name):
            table[name] = np.array(class_names)[totals.astype(int)]
        if (weights != 1).any():
            table[f"{name} weight"] = weights
    if workload.capabilities.has_readable:
        table["example"] = [workload.readable(source[index]) for index in range(len(source))]
    # A leading underscore only keeps a term out of metrics.jsonl.
    return table.rename(columns=lambda name: name.removeprefix("_"))


def _compute_means(totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each example's mean, which is NaN if its weight is 0. Text is returned unchanged."""
    if is_text(totals):
        return totals
    return totals / np.where(weights, weights, np.nan)


def render_summary(workdir: epath.Path, metadata: CheckpointMetadata, parameter_count: int) -> str:
    """Returns an HTML table of a checkpoint's progress, its losses and its evaluation metrics."""
    progress = f"{metadata.step:,} of {metadata.total_steps:,}"
    if metadata.finished:
        progress += ", finished"
    best_summary = "none yet"
    if best := metadata.best_evaluation:
        best_summary = f"{best['metric']} {best['value']:.5g} at step {best['step']:,}"
    fields = {
        "run": str(workdir),
        "workload": f"{metadata.settings['workload']}, {parameter_count:,} parameters",
        "step": progress,
        "best": best_summary,
    }
    for name, value in metadata.metrics_row.items():
        if name.startswith(("eval/", "train/loss")) and not isinstance(value, str):
            fields[name] = f"{value:.5g}"
    cell_tag = '<td style="text-align:left">'
    rows = [
        f"<tr>{cell_tag}<b>{html.escape(name)}</b></td>{cell_tag}{html.escape(value)}</td></tr>"
        for name, value in fields.items()
    ]
    return f"<table>{''.join(rows)}</table>"
