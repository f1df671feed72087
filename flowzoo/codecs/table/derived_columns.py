"""Detects arithmetic relations that hold in every row, so that their target column is computed and not learned."""

from dataclasses import dataclass, replace

import numpy as np

from flowzoo.codecs.table.rounding import compute_resolution, round_to_step

SAMPLE_SIZE = 2000  # rows on which candidates are screened
MAX_TERMS, MIN_ROW_COUNT, MIN_UNIQUE_COUNT = 12, 30, 10


@dataclass(frozen=True)
class DerivedColumn:
    """The relation target = offset + Σ weight × source, between column indices."""

    target: int
    sources: list[int]
    weights: list[float]
    offset: float = 0.0
    is_multiplicative: bool = False  # whether the relation holds between the logarithms
    has_residual: bool = False  # whether the model learns a residual, which is added to the result
    step: float = 0.0  # the result is rounded to a multiple of it

    def evaluate_formula(self, values: np.ndarray) -> np.ndarray:
        """Return the unrounded result without the residual, for `values` of shape (rows, columns)."""
        terms = values[:, self.sources]
        if not self.is_multiplicative:
            return np.asarray(terms @ self.weights + self.offset)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.exp(self.offset) * (terms**self.weights).prod(1))

    def compute_target(self, values: np.ndarray) -> np.ndarray:
        """Return the target column. If there is a residual, `values` holds it in the target column."""
        residual = values[:, self.target] if self.has_residual else 0
        return round_to_step(self.evaluate_formula(values) + residual, self.step)

    def is_satisfied(self, values: np.ndarray) -> bool:
        """Return whether the relation holds in every row, up to rounding."""
        actual, expected = self.evaluate_formula(values), values[:, self.target]
        return np.allclose(actual, expected, rtol=1e-12 if self.step else 1e-6, atol=0.51 * self.step, equal_nan=True)

    def leaks_extreme_value(self, values: np.ndarray) -> bool:
        """Return whether a coefficient reveals a column's minimum or maximum, as it does after min-max scaling."""
        columns = values[:, [self.target, *self.sources]]
        extremes = abs(np.concatenate([np.nanmin(columns, 0), np.nanmax(columns, 0)]))
        offset = np.exp(self.offset) if self.is_multiplicative else self.offset
        constants = [offset, 1 / offset if offset else 0]
        for weight in self.weights:
            constants += [weight, 1 / weight, offset / weight, offset + weight]
        precise = [abs(value) for value in constants if not np.isclose(value, float(f"{value:.2g}"), rtol=1e-6, atol=0)]
        return bool(np.isclose(extremes[:, None], precise, rtol=1e-3, atol=0).any())


def subsample_rows(values: np.ndarray) -> np.ndarray:
    """Return a strided sample of at least SAMPLE_SIZE rows, or all rows if there are fewer."""
    return values[:: max(len(values) // SAMPLE_SIZE, 1)]


def has_many_values(column: np.ndarray) -> bool:
    """Return whether `column` has at least MIN_UNIQUE_COUNT unique values other than NaN."""
    return len(np.unique(column[~np.isnan(column)])) >= MIN_UNIQUE_COUNT


def find_derived_column(
    values: np.ndarray, candidates: list[int], date_columns: list[int], is_multiplicative: bool
) -> DerivedColumn | None:
    """Regress each candidate column on the others through the inverse correlation matrix, and verify close fits."""
    sample = subsample_rows(values)
    candidates = [index for index in candidates if np.isnan(sample[:, index]).mean() < 0.25]
    if is_multiplicative:
        candidates = [index for index in candidates if (sample[:, index] > 0).mean() > 0.7]
    with np.errstate(divide="ignore", invalid="ignore"):
        matrix = np.log(sample[:, candidates]) if is_multiplicative else sample[:, candidates]
    matrix = matrix[np.isfinite(matrix).all(1)]
    if len(matrix) < len(candidates) + MIN_ROW_COUNT:
        return None
    is_varying = np.ptp(matrix, axis=0) > 0
    matrix, indices = matrix[:, is_varying], np.array(candidates, int)[is_varying]
    if len(indices) < 2:
        return None
    precision = np.linalg.inv(np.corrcoef(matrix.T) + 1e-10 * np.eye(len(indices)))
    # A derived column has no point masses, so the target with the highest cardinality is tried first.
    log_cardinalities = [int(np.log2(len(np.unique(column)))) for column in matrix.T]
    for target in np.lexsort((-matrix.std(0), np.negative(log_cardinalities))):
        residual_variance = 1 / precision[target, target]
        if residual_variance > 1e-2 or not has_many_values(matrix[:, target]):
            continue
        coefficients = abs(precision[target] * residual_variance)
        coefficients[target] = 0
        terms = (coefficients > max(residual_variance**0.5 / 2, 1e-6)).nonzero()[0]
        if not 0 < len(terms) <= MAX_TERMS:
            continue
        if len(terms) == 1 and indices[terms[0]] in date_columns and indices[target] not in date_columns:
            continue  # A year becomes a BinnedColumn of its date instead, which `where` can filter by.
        centered = matrix[:, terms] - matrix[:, terms].mean(0)
        weights = np.linalg.lstsq(centered, matrix[:, target] - matrix[:, target].mean())[0]
        step = compute_resolution(values[:, indices[target]])
        template = DerivedColumn(int(indices[target]), indices[terms].tolist(), [], 0, is_multiplicative, step=step)
        for digits in (1, 2, 3, 4, 6, 12):
            rounded_weights = [float(f"{weight:.{digits}g}") for weight in weights]
            offset = float(np.median(matrix[:, target] - matrix[:, terms] @ rounded_weights))
            for rounded_offset in (0.0, float(f"{offset:.{max(digits, 2)}g}"), offset):
                derived = replace(template, weights=rounded_weights, offset=rounded_offset)
                if (
                    derived.is_satisfied(sample)
                    and derived.is_satisfied(values)
                    and not derived.leaks_extreme_value(values)
                ):
                    return derived
    return None


def find_exact_relations(values: np.ndarray, number_columns: list[int], date_columns: list[int]) -> list[DerivedColumn]:
    """Find sums, products and unit conversions. The target of a later one may be a source of an earlier one."""

    def search_relations(included_dates: list[int], products_first: bool) -> list[DerivedColumn]:
        relations: list[DerivedColumn] = []
        for is_multiplicative in (products_first, not products_first):
            targets = {relation.target for relation in relations}
            candidates = sorted({*number_columns, *([] if is_multiplicative else included_dates)} - targets)
            while relation := find_derived_column(values, candidates, date_columns, is_multiplicative):
                relations.append(relation)
                candidates.remove(relation.target)
        return relations

    # The search uses only complete rows, and dates are often missing, so it also runs without the date columns.
    results = [search_relations(dates, False) for dates in ([[], date_columns] if date_columns else [[]])]
    # If the target of a sum is a factor of a product (bill = nights × rate), the product must be found first.
    return max([*results, search_relations(date_columns, True) if any(results) else []], key=len)


def find_residual_relations(values: np.ndarray, columns: list[int]) -> list[DerivedColumn]:
    """Find columns that equal another plus a small non-negative residual, in descending order of their mean."""
    sample, relations = subsample_rows(values), []
    candidates = [index for index in columns if has_many_values(sample[:, index])]
    candidates.sort(key=lambda index: np.nanmean(sample[:, index]))
    while candidates:
        target = candidates.pop()
        target_sample, is_known = sample[:, target], ~np.isnan(values[:, target])
        residuals = (target_sample[:, None] - sample[:, candidates])[~np.isnan(target_sample)]
        residual_stds, target_std = residuals.std(0), np.nanstd(target_sample)
        is_close = (residuals >= 0).all(0) & (residual_stds < 0.5 * target_std) & (residuals.mean(0) < target_std)
        for source in np.array(candidates, int)[is_close][residual_stds[is_close].argsort()].tolist():
            if is_known.sum() >= MIN_ROW_COUNT and (values[is_known, target] >= values[is_known, source]).all():
                step = compute_resolution(values[:, target])
                relations.append(DerivedColumn(target, [source], [1.0], has_residual=True, step=step))
                break
    return relations
