"""Plots of real against synthetic rows. Real rows appear only as counts, and only as counts >= `min_count`."""

import warnings

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from flowzoo.codecs.table.columns import AnyColumn, CategoricalColumn
from flowzoo.codecs.table.rounding import compute_safe_bounds, infer_step
from flowzoo.modalities.table.schema.summary import truncate_text
from flowzoo.reporting.plots import BLUE, ORANGE, create_axes, render_png

MAX_BAR_COUNT, MAX_BIN_COUNT, MAX_LABEL_LENGTH = 10, 30, 18


def suppress_small_counts(counts: np.ndarray, min_count: int) -> np.ndarray:
    """Replace each count below `min_count` with 0."""
    return np.where(counts >= min_count, counts, 0)


def format_percentage(fraction: float, _tick_position: float) -> str:
    """Format an axis tick."""
    return f"{100 * fraction:g}%"


def draw_histograms(
    axes: Axes, real: np.ndarray, synthetic: np.ndarray, edges: np.ndarray, min_count: int, real_label: str = "real"
) -> None:
    """Draw both histograms as fractions of their row counts. Values outside `edges` fall in the outer bins."""
    real_counts, synthetic_counts = (
        np.histogram(values[~np.isnan(values)].clip(edges[0], edges[-1]), edges)[0] for values in (real, synthetic)
    )
    real_fractions = suppress_small_counts(real_counts, min_count) / len(real)
    axes.stairs(real_fractions, edges, fill=True, alpha=0.45, color=ORANGE, label=real_label)
    axes.stairs(synthetic_counts / len(synthetic), edges, linewidth=1.6, color=BLUE, label="synthetic")
    axes.yaxis.set_major_formatter(format_percentage)


def render_plot(axes: Axes) -> bytes:
    """Return the plot as a PNG, with its labels rendered literally."""
    if axes.get_title("left"):  # Column plots have no title, and share one note in place of legends.
        axes.legend(frameon=False, fontsize=9)
    for text in (axes.title, *axes.get_xticklabels(), *axes.get_yticklabels()):
        text.set_parse_math(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        return render_png(axes)


def plot_column(column: AnyColumn, real: np.ndarray, synthetic: np.ndarray, min_count: int) -> bytes:
    """Plot one column: bars for its most frequent categories, or histograms of its values."""
    axes = create_axes("", 2.4)
    if isinstance(column, CategoricalColumn):
        real_counts, synthetic_counts = (
            np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(column.levels))
            for codes in (real, synthetic)
        )
        top_codes = np.argsort(-real_counts, kind="stable")[:MAX_BAR_COUNT]
        positions = np.arange(len(top_codes))
        real_fractions = suppress_small_counts(real_counts[top_codes], min_count) / len(real)
        axes.set_position((0.36, 0.12, 0.6, 0.84))
        axes.barh(positions - 0.2, real_fractions, 0.4, alpha=0.6, color=ORANGE, label="real")
        axes.barh(positions + 0.2, synthetic_counts[top_codes] / len(synthetic), 0.4, color=BLUE, label="synthetic")
        axes.set_yticks(positions, [truncate_text(str(column.levels[code]), MAX_LABEL_LENGTH) for code in top_codes])
        axes.xaxis.set_major_formatter(format_percentage)
        axes.invert_yaxis()
        return render_plot(axes)
    step = infer_step(real)
    low, high = compute_safe_bounds(real, max(min_count, int(np.isfinite(real).sum()) // 200), step)
    bin_count = min(MAX_BIN_COUNT, max(len(real) // (5 * min_count), 2))
    bin_width = (np.ceil((high - low + step) / bin_count / step) * step if step else (high - low) / bin_count) or 1.0
    if high > low:
        edges = np.arange(low - step / 2, high + step / 2 + bin_width * 0.999, bin_width)
    else:
        edges = low + np.array([-bin_width, bin_width])
    axes.set_position((0.15, 0.12, 0.78, 0.84))
    draw_histograms(axes, real, synthetic, edges, min_count)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=column.kind == "integer"))
    axes.xaxis.set_major_formatter("{x:,.10g}" if high >= 10_000 else "{x:.10g}")
    if column.kind == "date":
        ticks = np.unique([low, (low + high) / 2, high])
        axes.set_xticks(ticks, [text[:10] for text in column.format_values(ticks)])
    return render_plot(axes)


def plot_projection(real: np.ndarray, synthetic: np.ndarray, min_count: int) -> bytes:
    """Plot embedded rows on the synthetic rows' first two principal components."""
    mean = synthetic.mean(0)
    components = np.linalg.svd(synthetic[:1000] - mean, full_matrices=False)[2][[0, min(1, len(mean) - 1)]]
    real_xy, synthetic_xy = (components @ (points - mean).T for points in (real, synthetic))
    bin_count = int(np.clip((len(real) / min_count / 2) ** 0.5, 3, 40))
    edges = [
        np.histogram_bin_edges(values, bin_count, tuple(np.quantile(values, [0.002, 0.998]))) for values in synthetic_xy
    ]
    counts = suppress_small_counts(np.histogram2d(real_xy[0], real_xy[1], edges)[0], min_count)
    axes = create_axes("Two principal components", 3.4)
    axes.pcolormesh(*edges, np.sqrt(counts.T), cmap="Oranges", alpha=0.8)
    axes.fill([], [], color=ORANGE, alpha=0.6, label="real")
    axes.scatter(synthetic_xy[0, :1000], synthetic_xy[1, :1000], s=3, linewidths=0, color=BLUE, label="synthetic")
    axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
    return render_plot(axes)


def plot_distances(validation: np.ndarray, synthetic: np.ndarray, min_count: int) -> bytes:
    """Plot the distances from validation rows and from synthetic rows to their nearest training row."""
    axes, bin_count = create_axes("Distance to the nearest training row", 3.4), len(validation) // (3 * min_count)
    edges = np.linspace(0, np.quantile(synthetic, 0.99) or 1, min(max(bin_count, 3), MAX_BIN_COUNT) + 1)
    draw_histograms(axes, validation, synthetic, edges, min_count, "real, validation")
    return render_plot(axes)
