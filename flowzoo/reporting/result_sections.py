"""Figures that run reports and evaluation reports have in common."""

from collections.abc import Mapping, Sequence

from flowzoo.evaluation.metric_specs import get_metric_spec
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.reporting.plots import plot_curves

NFE_CHART_METRICS = ("fid", "fd", "precision", "recall")


def plot_metrics_against_nfe(results: Mapping[str, Sequence[EvaluationResult]]) -> dict[str, bytes]:
    """Plot each source's metrics against the network evaluations (NFE) per sample. Returns PNGs by caption."""
    figures, first_result = {}, next(iter(results.values()))[0]
    for spec in (get_metric_spec(key) for key in NFE_CHART_METRICS if key in first_result.scores):
        series = {
            name: sorted((result.protocol["nfe"], result.scores[spec.key]) for result in source_results)
            for name, source_results in results.items()
        }
        figures[spec.title] = plot_curves(spec.title, series, "network evaluations per sample (NFE)", log_x=True)
    return figures
