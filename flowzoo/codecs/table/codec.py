"""The table codec, which converts cells to values, values to variables, and variables to tokens and positions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from flowzoo.codecs.base import Codec, SampleFilter
from flowzoo.codecs.table.binned_columns import BinnedColumn, find_binned_columns
from flowzoo.codecs.table.column_groups import fit_column_groups
from flowzoo.codecs.table.columns import AnyColumn, CategoricalColumn, DateColumn, NumberColumn, PIIColumn
from flowzoo.codecs.table.constraints import RangeConstraint, find_inequality_constraints
from flowzoo.codecs.table.date_formats import SECONDS_PER_DAY
from flowzoo.codecs.table.derived_columns import DerivedColumn, find_exact_relations, find_residual_relations
from flowzoo.codecs.table.entity_counts import Entities
from flowzoo.codecs.table.rounding import compute_resolution, round_to_step
from flowzoo.codecs.table.row_filter import RowFilter
from flowzoo.codecs.table.segments import CONVENTIONAL_DATES, CONVENTIONAL_NUMBERS, Segmentation, split_segments
from flowzoo.codecs.table.stored_keys import from_stored_dict, to_stored_dict
from flowzoo.codecs.table.tokenizers import AnyTokenizer, CategoricalTokenizer, MixtureTokenizer, QuantileTokenizer
from flowzoo.codecs.token_features import count_token_features
from flowzoo.utils.errors import FlowzooError, format_list, format_suggestion
from flowzoo.utils.registry import codec_types

if TYPE_CHECKING:  # `flowzoo data inspect` reads a table without torch.
    import torch
    from torch import Tensor

# Not a power of two: the batch size is the stride of the logits, whose rows would map to the same cache sets.
CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 1984, 16_384


@dataclass(frozen=True)
class EntityKey:
    """The names of the columns that group rows into entities. If there are none, each row is a separate entity."""

    id_column: str | None = None
    static_columns: list[str] = field(default_factory=list)  # constant within an entity

    def __bool__(self) -> bool:
        return bool(self.id_column is not None or self.static_columns)

    def describe(self) -> str:
        """Return a phrase that names the key columns, for messages."""
        return self.id_column or f"the recurring values of {format_list(self.static_columns, 6)}"


def strip_format_indices(columns: list[AnyColumn], values: np.ndarray) -> np.ndarray:
    """Return `values` without the format indices of mixed-format dates, so that equal dates compare equal."""
    is_mixed = [isinstance(column, DateColumn) and column.is_composite for column in columns]
    return np.where(is_mixed, values.round(), values) if any(is_mixed) else values


def segment_column(column: AnyColumn, values: np.ndarray, min_count: int, entities: Entities) -> Segmentation:
    """Split a number or date column into segments and sentinels."""
    conventional = CONVENTIONAL_NUMBERS
    if isinstance(column, DateColumn):
        conventional = (CONVENTIONAL_DATES.astype(float)[:, None] * SECONDS_PER_DAY + [0, SECONDS_PER_DAY - 1]).ravel()
    return split_segments(values, min_count, compute_resolution(values), entities, conventional)


@codec_types.register("table")
@dataclass(frozen=True)
class TableCodec(Codec):
    """Converts between a table and the tensors that a model learns.

    Values are floats of shape (rows, columns), with NaN for a missing cell. Each column maps to zero or more
    variables, and each tokenizer encodes one or more variables. Encoded rows have shape (rows, tokenizers, 2), where
    the last axis holds a token and a position in [-1, 1].
    """

    modality: ClassVar[str] = "table"
    sample_suffix: ClassVar[str] = ".csv"

    columns: list[AnyColumn]
    derived_columns: list[DerivedColumn]
    binned_columns: list[BinnedColumn]
    range_constraints: list[RangeConstraint]
    inequality_constraints: list[tuple[int, int]]  # pairs of date columns with first <= second
    tokenizers: list[AnyTokenizer]
    sentinels: list[tuple[int, float]] = field(default_factory=list)  # a column index and an out-of-range value
    entity_key: EntityKey = field(default_factory=EntityKey)

    @classmethod
    def fit(
        cls,
        columns: list[AnyColumn],
        values: np.ndarray,
        min_count: int,
        use_mixtures: bool = False,
        entities: Entities = None,
    ) -> Self:
        """Detect the relations between `columns`, and fit the tokenizers.

        Args:
            columns: The inferred columns.
            values: Their values, of shape (rows, columns).
            min_count: The minimum number of entities that must have a value for the codec to store it.
            use_mixtures: Whether numbers use Gaussian mixture components instead of quantile bins.
            entities: Each row's entity index, or None if each row is a separate entity.
        """

        def find_columns(*column_types: type) -> list[int]:
            return [index for index, column in enumerate(columns) if isinstance(column, column_types)]

        segments = {
            index: segment_column(columns[index], values[:, index], min_count, entities)
            for index in find_columns(NumberColumn, DateColumn)
        }
        sentinels = [(index, value) for index in segments for value in segments[index].sentinels.tolist()]
        daily = [
            index for index, column in enumerate(columns) if isinstance(column, DateColumn) and column.accepts_any_day
        ]
        composite = {index for index, column in enumerate(columns) if column.is_composite}
        derived = find_exact_relations(values, sorted(set(find_columns(NumberColumn)) - composite), daily)
        for column_type in (NumberColumn, DateColumn):
            # A sentinel plus a generated residual would be neither the sentinel nor a valid value.
            excluded = {relation.target for relation in derived} | {index for index, _ in sentinels} | composite
            derived += find_residual_relations(values, sorted(set(find_columns(column_type)) - excluded))
        targets = {relation.target for relation in derived}
        unrelated = set(find_columns(NumberColumn, CategoricalColumn)).difference(
            targets, *(item.sources for item in derived)
        )
        units = dict.fromkeys(find_columns(NumberColumn), 1.0) | dict.fromkeys(
            find_columns(DateColumn), SECONDS_PER_DAY
        )
        binned = find_binned_columns(values, units, sorted(unrelated), min_count, entities)
        ranges = [
            RangeConstraint(index, segments[index].bounds[0][0], segments[index].bounds[-1][1])
            for index, column in enumerate(columns)
            if index in targets or (isinstance(column, DateColumn) and column.has_time)
        ]
        inequalities = find_inequality_constraints(strip_format_indices(columns, values), find_columns(DateColumn))
        codec = cls(columns, derived, binned, ranges, inequalities, [], sentinels)
        return replace(codec, tokenizers=codec._fit_tokenizers(values, min_count, use_mixtures, entities))

    def _fit_tokenizers(
        self, values: np.ndarray, min_count: int, use_mixtures: bool, entities: Entities
    ) -> list[AnyTokenizer]:
        variables, columns = self.to_variables(values), [self.columns[index] for index in self.variable_columns]
        is_numeric = [isinstance(column, NumberColumn | DateColumn) for column in columns]
        rare_levels = [
            column.fallback_index if isinstance(column, CategoricalColumn) and column.has_rare_level else None
            for column in columns
        ]
        tokenizers: list[AnyTokenizer] = [*fit_column_groups(variables, is_numeric, rare_levels, min_count, entities)]
        grouped = {variable for tokenizer in tokenizers for variable in tokenizer.variables}
        for index, column_index in enumerate(self.variable_columns):
            if index in grouped:
                continue
            if is_numeric[index]:
                sentinel_variables = columns[index].to_variables(np.array(self.get_sentinels(column_index)))
                sentinels = sentinel_variables[index - self.variable_columns.index(column_index)]
                tokenizer_class = MixtureTokenizer if use_mixtures else QuantileTokenizer
                tokenizers.append(tokenizer_class.fit(index, variables[index], min_count, entities, sentinels))
            else:
                tokenizers.append(CategoricalTokenizer.fit([index], variables, False, min_count, entities))
        return sorted(tokenizers, key=lambda tokenizer: min(tokenizer.variables))

    def get_config(self) -> dict[str, Any]:
        """Return the JSON-serializable state that config.json stores."""
        return self._config

    @cached_property
    def _config(self) -> dict[str, Any]:
        return to_stored_dict(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Validate a stored config, and build the codec from it."""
        return from_stored_dict(cls, dict(config))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of one encoded row."""
        return len(self.tokenizers), 2

    @property
    def example_shape(self) -> tuple[int, ...]:
        """The shape of one decoded row."""
        return (len(self.columns),)

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The number of features that a flow's network takes and returns for one row."""
        return (count_token_features(self.vocabulary),)

    @property
    def column_names(self) -> list[str]:
        """The column names, as strings."""
        return [str(column.name) for column in self.columns]

    @cached_property
    def vocabulary(self) -> list[dict[str, Any]]:
        """For each tokenizer, three lists with an entry per token.

        `counts` holds the row counts, `ranks` the sort order (None if unordered), and `spans` whether the position
        affects the decoded value.
        """
        return [tokenizer.build_vocabulary() for tokenizer in self.tokenizers]

    @cached_property
    def variable_columns(self) -> list[int]:
        """The column index of each variable."""
        no_rows = np.zeros((0, len(self.columns)))
        return [index for index in range(len(self.columns)) for _ in self._split_column(index, no_rows)]

    def describe_examples(self) -> str:
        return f"rows of {len(self.columns)} columns"

    def get_default_batch_size(self, device: "torch.device") -> int:
        return CPU_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_BATCH_SIZE

    def get_column_index(self, name: object) -> int:
        """Return the index of the column `name`, or raise a FlowzooError."""
        if str(name) not in self.column_names:
            raise FlowzooError(f"The table has no column '{name}'. {format_suggestion(str(name), self.column_names)}")
        return self.column_names.index(str(name))

    def get_derived_column(self, index: int) -> DerivedColumn | None:
        """Return the relation that computes column `index`, if there is one."""
        return next((derived for derived in self.derived_columns if derived.target == index), None)

    def get_sentinels(self, index: int) -> list[float]:
        """Return the sentinel values of column `index`."""
        return [value for column, value in self.sentinels if column == index]

    def _split_column(self, index: int, values: np.ndarray) -> list[np.ndarray]:
        if (derived := self.get_derived_column(index)) is None:
            return self.columns[index].to_variables(values[:, index])
        if not derived.has_residual:
            return []
        return [round_to_step(values[:, index] - derived.evaluate_formula(values), derived.step)]

    def to_variables(self, values: np.ndarray) -> list[np.ndarray]:
        """Split `values` into variables. A derived column has none, or only its residual."""
        return [variable for index in range(len(self.columns)) for variable in self._split_column(index, values)]

    def read_frame(self, frame: pd.DataFrame, source: object) -> np.ndarray:
        """Return the values of `frame`, which needs all columns except PII. `source` names it in errors."""
        cells = {str(name): column for name, column in frame.items()}
        required_names = [str(column.name) for column in self.columns if not isinstance(column, PIIColumn)]
        if missing_names := [name for name in required_names if name not in cells]:
            raise FlowzooError(f"{source} lacks the columns {format_list(missing_names)}.")
        values = np.zeros((len(frame), len(self.columns)), order="F")
        for index, (name, column) in enumerate(zip(self.column_names, self.columns, strict=True)):
            values[:, index] = column.read_cells(cells[name]) if name in cells else 0
        return values

    def compute_uncovered_fractions(self, frame: pd.DataFrame, values: np.ndarray) -> dict[str, float]:
        """Return, by column name, the fraction of the cells of `frame` outside the codec's bounds or levels."""
        fractions, variables, cells = {}, self.to_variables(values), frame.rename(columns=str)
        for tokenizer in self.tokenizers:
            supports = (
                tokenizer.values.T
                if isinstance(tokenizer, CategoricalTokenizer)
                else np.array([[tokenizer.low, tokenizer.high]])
            )
            for index, support in zip(tokenizer.variables, supports, strict=True):
                is_outside = (variables[index] < np.fmin.reduce(support)) | (variables[index] > np.fmax.reduce(support))
                fractions[self.column_names[self.variable_columns[index]]] = float(is_outside.mean())
        for name, column in zip(self.column_names, self.columns, strict=True):
            if isinstance(column, CategoricalColumn) and not column.has_rare_level:
                is_unknown = replace(column, fallback_index=-1).read_cells(cells[name]) < 0
                fractions[name] = float(is_unknown.mean())
        return fractions

    def encode(self, values: np.ndarray) -> "Tensor":
        """Convert `values` of shape (rows, columns) to a tensor of shape (rows, tokenizers, 2)."""
        import torch

        variables, x = self.to_variables(values), np.empty((len(values), *self.shape), np.float32)
        for index, tokenizer in enumerate(self.tokenizers):
            x[:, index, 0], x[:, index, 1] = tokenizer.encode(variables)
        return torch.from_numpy(x)

    def decode(self, x: "Tensor") -> np.ndarray:
        """Convert `x` of shape (rows, tokenizers, 2) to values of shape (rows, columns)."""
        encoded, variables = x.cpu().double().numpy(), dict[int, np.ndarray]()
        for tokenizer, (tokens, positions) in zip(self.tokenizers, encoded.transpose(1, 2, 0), strict=True):
            variables |= dict(zip(tokenizer.variables, tokenizer.decode(tokens.astype(int), positions), strict=True))
        by_column: dict[int, list[np.ndarray]] = {}
        for variable, index in enumerate(self.variable_columns):
            by_column.setdefault(index, []).append(variables[variable])
        values = np.zeros((len(x), len(self.columns)), order="F")
        targets = {derived.target for derived in self.derived_columns}
        for index, parts in by_column.items():
            values[:, index] = parts[0] if index in targets else self.columns[index].from_variables(parts)
        for index, sentinel in self.sentinels:
            if isinstance(self.columns[index], DateColumn) and index not in targets:
                # The time of day is a separate variable, so a sentinel is matched by its day.
                values[values[:, index] // SECONDS_PER_DAY == sentinel // SECONDS_PER_DAY, index] = sentinel
        relations: list[DerivedColumn | BinnedColumn] = [*reversed(self.derived_columns), *self.binned_columns]
        for relation in relations:
            column, result = self.columns[relation.target], relation.compute_target(values)
            values[:, relation.target] = column.align_to_calendar(result) if isinstance(column, DateColumn) else result
        return values

    def mark_valid_rows(self, values: np.ndarray) -> np.ndarray:
        """Mark the rows that satisfy all constraints. Clipping the other rows would violate their relations."""
        is_invalid = np.zeros(len(values), bool)
        for constraint in self.range_constraints:
            column_values = values[:, constraint.column]
            is_sentinel = np.isin(column_values, self.get_sentinels(constraint.column))
            is_invalid |= ((column_values < constraint.low) | (column_values > constraint.high)) & ~is_sentinel
        comparable = strip_format_indices(self.columns, values)
        for lower, upper in self.inequality_constraints:
            is_invalid |= comparable[:, lower] > comparable[:, upper]
        return ~is_invalid

    def build_sample_filter(self, where: Mapping[Any, Any] | None) -> SampleFilter:
        """Return the filter that accepts the rows that satisfy the constraints and have the values in `where`."""
        row_filter = RowFilter(self, where or {})
        return SampleFilter(row_filter.match_rows, row_filter.condition)

    def _fill_row_indices(self, values: np.ndarray, first_row: int) -> list[tuple[AnyColumn, np.ndarray]]:
        """Pair each column with its values. Those of a PII column become row indices, unless they are NaN."""
        row_indices = first_row + np.arange(len(values))
        return [
            (column, column_values + row_indices if isinstance(column, PIIColumn) else column_values)
            for column, column_values in zip(self.columns, values.T, strict=True)
        ]

    def format_samples(self, values: np.ndarray) -> pd.DataFrame:
        return self.to_frame(values)

    def to_frame(self, values: np.ndarray, first_row: int = 0, restore_object_dtype: bool = True) -> pd.DataFrame:
        """Convert `values` to a DataFrame with the input's dtypes.

        Args:
            values: Shape (rows, columns).
            first_row: The index of the first row in the complete output, which numbers the PII placeholders.
            restore_object_dtype: If False, columns that had dtype `object` get a native dtype.
        """
        cells = {column.name: column.to_series(data) for column, data in self._fill_row_indices(values, first_row)}
        if restore_object_dtype:
            for name in (column.name for column in self.columns if column.is_object_dtype):
                cells[name] = cells[name].astype(object).where(cells[name].notna(), None)
        return pd.DataFrame(cells)

    def to_texts(self, values: np.ndarray, first_row: int = 0) -> list[np.ndarray]:
        """Return each column's cells as strings in the input's format. The arguments are those of `to_frame`."""
        return [column.to_texts(data) for column, data in self._fill_row_indices(values, first_row)]
