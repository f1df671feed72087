"""The Data Shapley values of a DataModule's examples, and the recipe key `data.drop_worst`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowzoo.config.schema import DataConfig
from flowzoo.data.base import ExampleData
from flowzoo.data.datasets import ArrayDataset, get_fixed_permutation
from flowzoo.evaluation import shapley
from flowzoo.evaluation.metrics.pairwise import project_onto_principal_components
from flowzoo.modalities.lookup import get_modality
from flowzoo.modalities.table.readers.label_files import read_column
from flowzoo.utils.errors import FlowzooError, format_list
from flowzoo.utils.files import hash_values
from flowzoo.utils.logs import logger

MAX_VALIDATION_COUNT = 5000
# For the Monte Carlo methods, tmc and gradient.
PERMUTATION_COUNT, COMPONENT_COUNT, MAX_MONTE_CARLO_VALIDATION_COUNT = 100, 32, 500
LabeledFeatures = tuple[Tensor, np.ndarray]


def build_valuation_task(splits: list[LabeledFeatures], max_validation_count: int) -> shapley.ValuationTask:
    """Build a task from the training split and an optional validation split, which defaults to the training split."""
    classes, class_indices = np.unique(np.concatenate([labels for _, labels in splits]), return_inverse=True)
    x, validation_x = splits[0][0], splits[-1][0]
    if len(classes) < 2 or len(x) < 2 or not len(validation_x):
        raise FlowzooError(
            "Valuation requires at least two labels, two examples and one validation example, "
            f"got {len(classes)}, {len(x):,} and {len(validation_x):,}."
        )
    y, validation_y = torch.from_numpy(class_indices[: len(x)]), torch.from_numpy(class_indices[-len(validation_x) :])
    indices = torch.from_numpy(np.sort(get_fixed_permutation(len(validation_x))[:max_validation_count]))
    train_indices = indices if len(splits) == 1 else torch.full_like(indices, -1)
    return shapley.ValuationTask(x, y, validation_x[indices], validation_y[indices], train_indices)


def compute_shapley_values(splits: list[LabeledFeatures], method: str, seed: int) -> Tensor:
    """Return the value of each example of `splits[0]`."""
    if method in ("knn", "leave-one-out"):
        task = build_valuation_task(splits, MAX_VALIDATION_COUNT)
        return shapley.compute_knn_shapley(task) if method == "knn" else shapley.compute_leave_one_out(task)
    task = build_valuation_task(splits, MAX_MONTE_CARLO_VALIDATION_COUNT)
    x = project_onto_principal_components(torch.cat([task.x, task.validation_x]), COMPONENT_COUNT)
    x = functional.pad(x / x.square().sum(1).mean().sqrt().clamp_min(1e-12) * 3, (0, 1), value=1)
    task = replace(task, x=x[: len(task.x)], validation_x=x[len(task.x) :])
    permutations = shapley.sample_permutations(task, PERMUTATION_COUNT, seed)
    return (shapley.compute_tmc_shapley if method == "tmc" else shapley.compute_gradient_shapley)(task, permutations)


def compute_example_values(
    data: ExampleData, validation_dataset: ArrayDataset | None, method: str, features: str | None, seed: int
) -> np.ndarray:
    """Return the value of each training example. One without a label has the value 0."""
    datasets = [
        data.train_dataset,
        *([validation_dataset.subsample(MAX_VALIDATION_COUNT)] if validation_dataset else []),
    ]
    splits = get_modality(data.space).get_evaluator_class().extract_labeled_features(data, datasets, features)
    label_masks = [~np.isnan(labels) for _, labels in splits]
    if not label_masks[0].all():
        logger.info(f"{(~label_masks[0]).sum():,} rows have no target, so their value is 0.")
    splits = [(x[mask], labels[mask]) for (x, labels), mask in zip(splits, label_masks, strict=True)]
    labeled_values = compute_shapley_values(splits, method, seed).numpy()
    # Average over duplicate examples, so that their values do not depend on how a sort breaks ties.
    rows = np.column_stack([splits[0][0].numpy(), splits[0][1].astype(np.float32)])
    groups = np.unique(rows, axis=0, return_inverse=True)[1]
    values = np.zeros(len(datasets[0]))
    values[label_masks[0]] = (np.bincount(groups, labeled_values) / np.bincount(groups))[groups]
    return values


def drop_lowest_valued(data: ExampleData, config: DataConfig) -> None:
    """Remove the lowest-valued fraction of the training split. The validation split is neither used nor changed."""
    train = data.train_dataset
    if config.values:
        try:
            values = np.array(read_column(Path(config.values), "value", train, train.rows.tolist()), dtype=float)
        except ValueError as error:
            raise FlowzooError(f"The values in {config.values} must be numbers: {error}") from error
    else:
        values = compute_example_values(data, None, "knn", None, 0)
    drop_count = min(round((config.drop_worst or 0) * len(train)), len(train) - 1)
    indices = np.sort(values.argsort(kind="stable")[:drop_count])
    remaining = replace(
        train, rows=np.delete(train.rows, indices), key=hash_values(train.key, "without", indices.tolist())
    )
    data.set_splits(remaining, data.validation_dataset)
    if remaining.labels is not None:
        data.space = replace(data.space, label_counts=remaining.label_counts)
    labels = train.get_conditions(indices)[0]
    counts = Counter(train.label_names[label] for label in labels).most_common() if labels is not None else []
    by_label = f" By label: {format_list(f'{name} {count:,}' for name, count in counts)}." if counts else ""
    logger.info(f"Dropping the {drop_count:,} lowest-valued examples.{by_label}")
