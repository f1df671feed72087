"""Data swapping: exchanges static attributes between similar entities before training.

An entity with many rows repeats one combination of static values, which any network memorizes if it trains for long
enough. After swapping, the training rows hold recombined values with nearly the same joint distribution.
"""

import numpy as np

from flowzoo.codecs.table.codec import TableCodec
from flowzoo.codecs.table.entity_counts import combine_codes


def partition_points(points: np.ndarray, min_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Split points at medians into clusters of at least `min_size`. Returns their order, and the clusters' edges."""
    order, edges = np.arange(len(points)), np.array([0, len(points)])
    while (is_split := (sizes := np.diff(edges)) >= 2 * min_size).any():
        ordered, clusters = points[order], np.repeat(np.arange(len(sizes)), sizes)
        means, squares = (np.add.reduceat(moment, edges[:-1]) / sizes[:, None] for moment in (ordered, ordered**2))
        axes = (squares - means**2).argmax(1)
        order = order[np.lexsort((ordered[np.arange(len(order)), axes[clusters]], clusters))]
        edges = np.union1d(edges, (edges[:-1] + sizes // 2)[is_split])
    return order, edges


def swap_static_values(codec: TableCodec, encoded: np.ndarray, entities: np.ndarray, min_count: int) -> None:
    """Replace the rare static values of repeated entities by those of similar entities, in place.

    `encoded` has shape (rows, tokenizers, 2). An entity keeps its values in the column groups of lowest cardinality,
    as long as `min_count` entities share their combination.
    """
    static_columns = {index for index, name in enumerate(codec.column_names) if name in codec.entity_key.static_columns}
    groups = [
        index
        for index, tokenizer in enumerate(codec.tokenizers)
        if static_columns.intersection(codec.variable_columns[variable] for variable in tokenizer.variables)
    ]
    _, first_rows, entities, row_counts = np.unique(entities, True, True, True)
    if not groups or min_count < 2 or len(first_rows) < 2:
        return
    profiles = encoded[first_rows][:, groups]
    codes = [combine_codes(*profiles[:, index].T) for index in range(len(groups))]
    points = np.empty(profiles.shape[:2])
    for index, group in enumerate(groups):
        tokens, ranks = profiles[:, index, 0].astype(int), codec.vocabulary[group]["ranks"]
        points[:, index] = (tokens if ranks is None else np.array(ranks)[tokens]) + profiles[:, index, 1] / 2
    order, edges = partition_points(points / points.std(0).clip(1e-9), min_count)
    positions = order.argsort()[entities]
    clusters = np.searchsorted(edges, positions, "right") - 1
    starts, sizes = edges[clusters], np.diff(edges)[clusters]
    # Distinct offsets within the cluster make successive column groups come from different entities.
    offsets, prefix = np.random.default_rng(0).integers(sizes - 1), np.zeros(len(first_rows), int)
    for iteration, index in enumerate(sorted(range(len(groups)), key=lambda index: codes[index].max())):
        prefix = combine_codes(prefix, codes[index])
        rows = ((np.bincount(prefix)[prefix] < min_count) & (row_counts > 1))[entities]
        donors = order[starts + (positions - starts + 1 + (offsets + iteration) % (sizes - 1)) % sizes]
        encoded[rows, groups[index]] = profiles[donors[rows], index]
