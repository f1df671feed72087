"""Groups discrete variables with functional dependencies into one tokenizer, so only real combinations occur."""

import numpy as np
import pandas as pd

from flowzoo.codecs.table.entity_counts import Entities, count_entities_by_code
from flowzoo.codecs.table.tokenizers import CategoricalTokenizer

SAMPLE_SIZE = 1000  # rows on which candidate pairs are screened
MAX_RARE_FRACTION = 0.05  # maximum fraction of rows whose combination is below `min_count`


def is_function_of(source: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return whether each column of `targets`, of shape (rows, k), is a function of the codes `source`."""
    representative_rows = np.zeros(source.max(initial=0) + 1, int)
    representative_rows[source] = np.arange(len(source))
    return np.asarray((targets[representative_rows[source]] == targets).all(0))


def fit_column_groups(
    variables: list[np.ndarray],
    is_numeric: list[bool],
    rare_levels: list[int | None],
    min_count: int,
    entities: Entities,
) -> list[CategoricalTokenizer]:
    """Return a tokenizer for each group of two or more dependent variables.

    `rare_levels` holds, for each variable, the value that replaces its rare values, or None.
    """
    codes, is_informative, cardinalities = {}, {}, {}
    for index, variable in enumerate(variables):
        variable_codes = pd.factorize(variable, use_na_sentinel=False)[0].astype(np.int32)
        is_frequent = count_entities_by_code(variable_codes, entities) >= min_count
        has_frequent_value = is_frequent[variable_codes]
        if has_frequent_value.mean() >= 1 - MAX_RARE_FRACTION and len(is_frequent) > 1:
            codes[index], cardinalities[index] = variable_codes, int(is_frequent.sum())
            is_informative[index] = has_frequent_value & ~np.isnan(variable) & (variable != rare_levels[index])
    if len(codes) < 2:
        return []
    stride, candidates = max(len(variables[0]) // SAMPLE_SIZE, 1), list(codes)
    sample = np.stack([codes[index][::stride] for index in candidates], axis=1)
    groups, tokenizers = {index: [index] for index in codes}, dict[int, CategoricalTokenizer]()
    for source in sorted(codes, key=lambda index: -cardinalities[index]):
        rows = is_informative[source]
        if rows.mean() < 0.5:
            continue
        is_candidate = is_function_of(codes[source][::stride][rows[::stride]], sample[rows[::stride]])
        for target in np.array(candidates)[is_candidate].tolist():
            target_codes = codes[target][rows]
            if (
                target in groups[source]
                or target_codes.min() == target_codes.max()
                or not is_function_of(codes[source][rows], target_codes[:, None])
            ):
                continue
            members = sorted(groups[source] + groups[target], key=lambda i: (-cardinalities[i], is_numeric[i]))
            tokenizer = CategoricalTokenizer.fit(members, variables, is_numeric[members[0]], min_count, entities)
            keeps_all_values = all(
                len(np.unique(values)) >= cardinalities[index]
                for index, values in zip(members, tokenizer.values.T, strict=True)
            )
            is_compact = len(tokenizer.row_counts) <= 2 * cardinalities[members[0]]
            if keeps_all_values and is_compact and sum(tokenizer.row_counts) >= (1 - MAX_RARE_FRACTION) * len(rows):
                groups |= dict.fromkeys(members, members)
                tokenizers |= dict.fromkeys(members, tokenizer)
    return [tokenizer for index, tokenizer in tokenizers.items() if index == tokenizer.variables[0]]
