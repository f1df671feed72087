"""The evaluator of tables."""

from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
from torch import Tensor

from flowzoo.data.base import ExampleData
from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.evaluator import ENCODING_KEYS, Evaluator, ResultsBySource, Row, select_source_keys
from flowzoo.evaluation.metrics.scores import require_min_count
from flowzoo.evaluation.request import EvaluationRequest, SampleSource
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import MAX_REFERENCE_COUNT
from flowzoo.evaluation.validator import ValidationOptions, Validator
from flowzoo.methods.base import Method
from flowzoo.modalities.table.datamodule import TableData
from flowzoo.modalities.table.evaluation_sources import SourceReader, SourceRows, read_real_table
from flowzoo.modalities.table.metrics.invalid_cells import describe_unknown_values
from flowzoo.modalities.table.metrics.leaks import describe_leak
from flowzoo.modalities.table.metrics.statistics import TableFeatureEncoder
from flowzoo.modalities.table.scoring import TableScorer, sample_rows
from flowzoo.modalities.table.validator import MAX_LOSS_ROWS, TableValidator
from flowzoo.models.sampling.sampler import Sampler, get_default_device
from flowzoo.reporting.html import Section
from flowzoo.reporting.metric_tables import format_protocol
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger

MIN_DEFAULT_ROW_COUNT, MAX_ROW_COUNT = 1000, 50_000
MAX_PLOTTED_SOURCES = 4
MAX_CLASS_COUNT, TARGET_BIN_COUNT = 20, 5  # For valuation, a numeric target with more values is binned.
TABLE_ENCODING_KEYS = (*ENCODING_KEYS, "target", "numbers", "columns", "min_count")


class TableEvaluator(TableScorer, Evaluator):
    """Evaluates table models, table files and DataFrames."""

    supported_options = frozenset({"holdout", "target", "paper"})

    @classmethod
    def from_datamodule(cls, data: ExampleData, models: Sequence[Sampler], sample_count: int) -> Self:
        return cls(cast(TableData, data), MAX_REFERENCE_COUNT)

    @classmethod
    def from_request(cls, request: EvaluationRequest) -> Self:
        options = request.options
        real = read_real_table(request.reference_model, options.data, options.holdout, options.target)
        if options.paper and real.target is None:
            raise FlowzooError("`paper` requires a column to predict. Set `target`.")
        return cls(real, MAX_ROW_COUNT, options.k, options.paper)

    @classmethod
    def create_validator(cls, method: Method, data: Any, options: ValidationOptions) -> Validator:
        options.reject_features("A table is scored on its columns")
        if not isinstance(data, TableData):
            raise FlowzooError(f"`data` must be a TableData for a table model, got {type(data).__name__}.")
        data.apply_space(method.space, "the model")
        row_count = options.sample_count
        evaluator = None if row_count == 0 else cls(data, max(row_count or 0, MAX_REFERENCE_COUNT))
        return TableValidator(evaluator, method, data, options)

    @classmethod
    def read_samples(cls, source: SampleSource) -> Any:
        """Return the location unread: parsing it requires the real table's codec."""
        source.require_format("table")
        return source.location

    @classmethod
    def count_loss_examples(cls, validation_count: int) -> int:
        return MAX_LOSS_ROWS

    @classmethod
    def require_rankable(cls, models: Sequence[Sampler]) -> None:
        if (count := len({model.space.fingerprint for model in models})) > 1:
            raise FlowzooError(f"The models differ in their columns: they have {count} different codecs.")

    @classmethod
    def should_rank_by_samples(cls, models: Sequence[Sampler], validation_count: int) -> bool:
        """Return False: training also selects a table's flow by its validation loss."""
        return False

    @classmethod
    def identify_training_data(cls, model: Sampler) -> dict[str, Any]:
        """Ignore the hash of the rows. It depends on the codec, which may differ between the models."""
        return select_source_keys(model.data_section, TABLE_ENCODING_KEYS)

    def get_criterion(self, sample_count: int) -> str:
        return "detection"

    def evaluate_model(self, model: Sampler, sample_count: int, seed: int = 0) -> EvaluationResult:
        scores = self.compute_metrics(sample_rows(model, sample_count, seed))
        return EvaluationResult(scores, self.build_protocol(sample_count, model, seed), real_scores=self.real_scores)

    def evaluate_sources(self, request: EvaluationRequest) -> ResultsBySource:
        options = request.options
        default_count = min(max(len(self.data.train_dataset), MIN_DEFAULT_ROW_COUNT), MAX_ROW_COUNT)
        row_count = default_count if options.n is None else options.n
        require_min_count(row_count, "rows", self.k)
        if self.unsupported_reason:
            raise FlowzooError(self.unsupported_reason)
        # Every source is read before any is scored, and files before models, so that an invalid one fails early.
        reader = SourceReader(self, has_holdout=options.holdout is not None)
        rows = {name: [reader.read_file(name, location, options.n)] for name, location in request.sample_sets.items()}
        for name, source in request.models.items():
            models = source.load_variants(get_default_device())
            rows[name] = [reader.sample_model(name, model, row_count, options.seed) for model in models]
        results = {name: [self.evaluate_rows(name, variant) for variant in rows[name]] for name in request.source_names}
        if self.target_index is not None and "utility" not in self.real_scores:
            logger.info(
                "The utility metric is skipped: it requires a feature column, and two target values in validation rows."
            )
        return results

    def evaluate_rows(self, name: str, rows: SourceRows) -> EvaluationResult:
        """Return the result of the source named `name`."""
        message = f"Scoring {len(rows.values):,} rows of {name}."
        if not rows.is_validation_unseen:
            message += (
                " It may have been trained on the validation rows, so its utility may be overestimated and the "
                "membership metrics are omitted. Pass rows that it was not trained on as `holdout`."
            )
        logger.info(message)
        return EvaluationResult(
            self.compute_metrics(rows.values, rows.is_validation_unseen),
            rows.protocol,
            real_scores=self.real_scores,
            findings={"leaks": rows.leaks, "unknown_values": rows.unknown_values},
            samples=rows.values,
        )

    @classmethod
    def format_results(cls, rows: Sequence[Row]) -> tuple[list[list[str]], list[str]]:
        """Return a table with one column per source, and notes on the protocols, leaks and unknown values."""
        from flowzoo.modalities.table.reporter import build_scores_table

        titles = [row["source"] for row in rows]
        if len(set(titles)) < len(titles):
            titles = [f"{row['source']} (steps={row['protocol'].get('steps', 1)})" for row in rows]
        notes = [f"{title}: {format_protocol(row['protocol'])}." for title, row in zip(titles, rows, strict=True)]
        for title, row in zip(titles, rows, strict=True):
            notes += [f"LEAK in {title}: {describe_leak(leak)}." for leak in row["leaks"]]
            if unknown_values := row["unknown_values"]:
                notes.append(
                    f"Unknown values in {title}, counted as errors: {describe_unknown_values(unknown_values)}."
                )
        return build_scores_table(dict(zip(titles, rows, strict=True)), rows[0]["real"]), notes

    def build_report_sections(self, results: ResultsBySource) -> list[Section]:
        from flowzoo.modalities.table.reporter import build_comparison_sections

        sections: list[Section] = []
        if len(results) <= MAX_PLOTTED_SOURCES:
            for name, variants in results.items():
                assert variants[-1].samples is not None
                sections += build_comparison_sections(
                    self, variants[-1].samples, f"of {name}" if len(results) > 1 else ""
                )
        return sections

    @classmethod
    def extract_labeled_features(
        cls, data: ExampleData, datasets: Sequence[ArrayDataset], features: str | None
    ) -> list[tuple[Tensor, np.ndarray]]:
        """Use the target as the label, and the other public columns as the features."""
        if features is not None:
            raise FlowzooError(
                f"`features` must be None for a table, whose columns are the features, got {features!r}."
            )
        scorer = cls(cast(TableData, data), len(datasets[0]))
        if (target_index := scorer.target_index) is None:
            raise FlowzooError("Valuation of a table requires a label column: set `target`, or data.target.")
        is_feature = np.arange(len(scorer.public_columns)) != target_index
        if not is_feature.any():
            raise FlowzooError(f"The table has no other column to predict the target '{scorer.data.target}' from.")
        tables = [dataset.get_examples(slice(None))[0][:, scorer.public_columns] for dataset in datasets]
        encoder = TableFeatureEncoder(tables[0][:, is_feature], scorer.encoder.is_numeric[is_feature])
        labels = [rows[:, target_index] for rows in tables]
        if scorer.encoder.is_numeric[target_index] and len(np.unique(labels[0])) > MAX_CLASS_COUNT:
            logger.info(f"The target is numeric, so the labels are its {TARGET_BIN_COUNT} quantile ranges.")
            edges = np.nanquantile(labels[0], np.arange(1, TARGET_BIN_COUNT) / TARGET_BIN_COUNT)
            labels = [np.where(np.isnan(values), np.nan, np.searchsorted(edges, values)) for values in labels]
        return [(encoder.embed_rows(rows[:, is_feature]), values) for rows, values in zip(tables, labels, strict=True)]
