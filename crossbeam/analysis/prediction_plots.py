"""Plots of a model's prediction errors: a confusion matrix, misclassified images, and masks."""

import math
from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from crossbeam.analysis import figures
from crossbeam.data.image import image_processing

MAX_CLASSES = 30
IMAGES_PER_ROW = 6
THUMBNAIL_SIZE = 256
ANATOMICAL_PLANES = ("sagittal", "coronal", "axial")  # Normal to axes 0, 1 and 2.


def draw_confusion_matrix(table: pd.DataFrame, class_names: Sequence[str]) -> Figure:
    """Returns the confusion matrix of a `Run.per_example` table.

    With over `MAX_CLASSES` classes, it shows those that are involved in the most errors.
    """
    errors = _select_misclassified(table)
    error_counts = pd.concat([errors["label"], errors["predicted"]]).value_counts()
    worst_classes = sorted(class_names, key=lambda name: -error_counts.get(name, 0))[:MAX_CLASSES]
    classes = [name for name in dict.fromkeys(class_names) if name in worst_classes]
    crosstab = pd.crosstab(table["label"], table["predicted"])
    counts = crosstab.reindex(index=classes, columns=classes, fill_value=0).to_numpy()
    size = 2.5 + 0.35 * len(classes)
    figure = figures.create_figure(size, size)
    chart = figure.add_subplot(xlabel="predicted", ylabel="label")
    chart.imshow(counts, cmap="Blues")
    chart.set_xticks(range(len(classes)), classes, rotation=45, ha="right", parse_math=False)
    chart.set_yticks(range(len(classes)), classes, parse_math=False)
    for row, column in np.argwhere(counts).tolist():
        color = "white" if counts[row, column] > counts.max() / 2 else "black"
        chart.text(column, row, counts[row, column], ha="center", va="center", color=color, size=8)
    return figure


def draw_misclassified_images(table: pd.DataFrame, count: int) -> Figure:
    """Returns a grid of the `count` misclassified images with the highest loss in `table`."""
    errors = _select_misclassified(table).nlargest(count, "loss")
    row_count = max(1, math.ceil(len(errors) / IMAGES_PER_ROW))
    figure = figures.create_figure(11, 2.2 * row_count)
    figure.suptitle("The worst mistakes" if len(errors) else "No mistakes")
    for index, row in enumerate(errors.itertuples()):
        chart = figure.add_subplot(row_count, IMAGES_PER_ROW, index + 1)
        chart.imshow(image_processing.decode_image(row.example, THUMBNAIL_SIZE))
        chart.set_title(f"{row.label}, predicted as\n{row.predicted}", size=9, parse_math=False)
        chart.set_axis_off()
    return figure


def _select_misclassified(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["label"] != table["predicted"]]


def draw_volume_slices(
    title: str, image: np.ndarray, masks: Mapping[str, np.ndarray], label_names: Mapping[int, str]
) -> Figure:
    """Returns three orthogonal slices of a volume, in a row for each mask that overlays them.

    Args:
        title: The figure's title.
        image: The volume, with channels last. The first channel is shown.
        masks: Label volumes, by row title. Each slice is the one with the most labelled voxels.
        label_names: The name of each label value. Value 0 is the background.
    """
    is_foreground = np.logical_or.reduce([mask > 0 for mask in masks.values()])
    colors = {
        value: figures.get_color(index, len(label_names))
        for index, value in enumerate(label_names)
        if value != 0
    }
    palette = np.zeros((256, 4))
    palette[list(colors)] = mpl.colors.to_rgba_array(list(colors.values()), 0.5)
    figure = figures.create_figure(9, 3 * len(masks) + 0.6)
    figure.suptitle(title, parse_math=False)
    charts = figure.subplots(len(masks), 3, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for axis, plane in enumerate(ANATOMICAL_PLANES):
        slice_index = is_foreground.sum(tuple({0, 1, 2} - {axis})).argmax()
        for chart, (mask_name, mask) in zip(charts[:, axis], masks.items(), strict=True):
            chart.imshow(image[..., 0].take(slice_index, axis).T, cmap="gray", origin="lower")
            chart.imshow(palette[mask.take(slice_index, axis).T], origin="lower")
            chart.set_title(f"{mask_name}, {plane} {slice_index}", size=9)
    patches = [
        mpl.patches.Patch(color=color, label=label_names[value]) for value, color in colors.items()
    ]
    legend = figure.legend(handles=patches, loc="outside lower center", ncols=6)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
