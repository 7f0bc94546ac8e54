"""Matplotlib figures in crossbeam's style. Matplotlib is slow to import, so is imported on use."""

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def create_figure(width: float, height: float) -> "Figure":
    """Returns an empty figure of this size in inches, without using pyplot's global state."""
    from matplotlib.figure import Figure

    class NotebookFigure(Figure):
        """A figure that a notebook displays although pyplot has registered no formatter."""

        def _repr_png_(self) -> bytes:
            buffer = io.BytesIO()
            self.savefig(buffer, format="png")
            return buffer.getvalue()

    return NotebookFigure(figsize=(width, height), layout="constrained")


def get_color(index: int, count: int) -> str:
    """Returns the hexadecimal color of series number `index`, out of `count`."""
    import matplotlib as mpl

    if count <= 10:
        return mpl.colors.to_hex(mpl.colormaps["tab10"](index))
    return mpl.colors.to_hex(mpl.colormaps["turbo"](0.05 + 0.9 * index / count))


def style_chart(chart: "Axes", title: str, x_label: str) -> None:
    """Sets the title and the x label of `chart`, and gives it a light grid and an open frame."""
    chart.set_title(title, loc="left", parse_math=False)
    chart.set_xlabel(x_label)
    chart.spines[["top", "right"]].set_visible(False)
    chart.grid(alpha=0.25)
