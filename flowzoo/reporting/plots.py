"""Line charts and Matplotlib helpers for reports."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullLocator

Series = Mapping[str, Sequence[tuple[float, float]]]
BLUE, ORANGE = "#1f6fb2", "#e07b1a"


def create_axes(title: str, height: float = 3.0) -> Axes:
    """Return the axes of a new figure, `height` inches high, in the report's style."""
    axes = Figure(figsize=(4.4, height), dpi=130).add_axes((0.15, 0.5 / height, 0.82, 1 - 0.85 / height))
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    return axes


def render_png(axes: Axes) -> bytes:
    """Return the figure of `axes` as a PNG."""
    buffer, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def plot_curves(title: str, series: Series, x_label: str, log_x: bool = False) -> bytes:
    """Return a PNG with one line of (x, y) points for each series. A wide positive range gets a log y-axis."""
    axes, lines = create_axes(title), []
    for points in series.values():
        lines += axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "", linewidth=1.4)
    x, y = np.concatenate([np.array(points) for points in series.values()]).T
    if y.min() > 0 and y.max() > 5 * np.median(y) and y.max() > 20 * y.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    if log_x:
        axes.set_xscale("log")
        axes.set_xticks(np.unique(x), [f"{value:.4g}" for value in np.unique(x)])
        axes.xaxis.set_minor_locator(NullLocator())
    if len(series) > 1:
        for text in axes.legend(lines, list(series), frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)
    axes.set_xlabel(x_label, fontsize=9)
    axes.grid(alpha=0.25)
    return render_png(axes)
