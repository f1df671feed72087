"""Previews and report sections for tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.evaluation.metric_specs import VALIDATION_LOSS, get_metric_spec
from flowzoo.modalities.table.metric_specs import TABLE_METRICS
from flowzoo.modalities.table.metrics.statistics import compute_shape_errors
from flowzoo.modalities.table.plots import plot_column, plot_distances, plot_projection
from flowzoo.modalities.table.scoring import TableScorer, sample_rows
from flowzoo.modalities.table.writer import TableWriter
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.html import Section
from flowzoo.reporting.metric_tables import format_number, format_protocol
from flowzoo.reporting.reporter import ReportContext, Reporter
from flowzoo.reporting.run_sections import build_curves_section

PREVIEW_ROW_COUNT, PLOTTED_ROW_COUNT, DISPLAYED_ROW_COUNT = 100, 5000, 10
MAX_COLUMN_PLOTS, MAX_PROJECTED_ROWS = 24, 20_000
PRIVACY_NOTE = "PII columns and rare values are excluded, but this is not differential privacy."


class TableReporter(Reporter):
    """Previews rows as a CSV file, and compares synthetic with real rows in the report."""

    def write_preview(self, model: Sampler, path: Path) -> None:
        batches = model.stream_samples(PREVIEW_ROW_COUNT)
        TableWriter(model.space).write_samples(path.with_suffix(".csv"), batches, PREVIEW_ROW_COUNT)

    def build_report_sections(self, context: ReportContext) -> list[Section]:
        model, evaluator = context.model, context.evaluator
        codec = model.space.require_codec(TableCodec)
        values = sample_rows(model, PLOTTED_ROW_COUNT if evaluator else DISPLAYED_ROW_COUNT)
        rows = zip(*codec.to_texts(values[:DISPLAYED_ROW_COUNT]), strict=True)
        return [
            *build_scores_sections(model.metadata, context.criterion),
            Section("Synthetic rows", [codec.column_names, *rows], [PRIVACY_NOTE]),
            *(build_comparison_sections(evaluator, values) if evaluator else []),
            *([Section("Inferred column types", evaluator.data.format_details())] if evaluator else []),
            build_curves_section(context.history),
        ]


def build_scores_table(scores: Mapping[str, Mapping[str, Any]], real_scores: Mapping[str, float]) -> list[list[str]]:
    """Return a header and one row for each metric, with a column for each source in `scores`."""
    table = [["score", *scores, "real rows", "meaning"]]
    for spec in TABLE_METRICS:
        if any(spec.key in source_scores for source_scores in scores.values()):
            values = (source_scores.get(spec.key) for source_scores in (*scores.values(), real_scores))
            table.append([spec.title, *map(format_number, values), spec.description])
    return table


def build_scores_sections(metadata: ModelMetadata, criterion: str | None) -> list[Section]:
    """Return the section with the saved model's metrics, or none if it was not evaluated."""
    if not metadata.real_scores:
        return []
    rule = "the last with about the best" if criterion == VALIDATION_LOSS.key else "with the best"
    selection = f", {rule} {get_metric_spec(criterion).title}" if criterion else ""
    notes = [
        f"The saved model is from step {metadata.step:,}{selection}.",
        f"Protocol: {format_protocol(metadata.protocol)}.",
    ]
    return [Section("Scores", build_scores_table({"synthetic": metadata.scores}, metadata.real_scores), notes)]


def build_comparison_sections(evaluator: TableScorer, values: np.ndarray, title_suffix: str = "") -> list[Section]:
    """Plot the synthetic rows `values` against the real rows: jointly, and in the columns that differ most."""
    if not evaluator.public_columns:
        return []
    encoder, min_count, rows = evaluator.encoder, evaluator.data.min_count, values[:, evaluator.public_columns]
    # One row per entity, so that the plots count entities.
    train_rows = encoder.train_values[evaluator.train_representatives]
    real_points, synthetic_points = (
        encoder.embed_rows(table[:MAX_PROJECTED_ROWS]).numpy() for table in (train_rows, rows)
    )
    row_figures = {"Projection": plot_projection(real_points, synthetic_points, min_count)}
    if not evaluator.unsupported_reason:
        validation_distances = evaluator.validation_distances[evaluator.validation_representatives]
        row_figures["Distances"] = plot_distances(validation_distances, evaluator.compute_distances(values), min_count)
    columns = [evaluator.data.space.require_codec(TableCodec).columns[index] for index in evaluator.public_columns]
    column_figures = {
        str(columns[index].name): plot_column(columns[index], train_rows[:, index], rows[:, index], min_count)
        for index in sorted(np.argsort(compute_shape_errors(rows, encoder))[-MAX_COLUMN_PLOTS:])
    }
    row_notes = [f"Real data is plotted as entity counts. Counts below {min_count} are suppressed."]
    column_notes = ["Real rows are orange, and synthetic rows are blue."]
    if len(column_figures) < len(columns):
        column_notes.append(f"The {len(column_figures)} columns that differ most.")
    return [
        Section(f"Rows {title_suffix}".strip(), notes=row_notes, figures=row_figures),
        Section(f"Columns {title_suffix}".strip(), notes=column_notes, figures=column_figures, captions=True),
    ]
