"""Metrics that fit a model to the rows: detection, utility, and the protocol of IT-GAN's paper."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
from sklearn import ensemble, linear_model, metrics, neural_network, svm, tree
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import PredefinedSplit, StratifiedKFold, cross_val_score

from flowzoo.codecs.table.entity_counts import Entities, combine_codes
from flowzoo.modalities.table.metrics.statistics import TableFeatureEncoder
from flowzoo.utils.progress import track_progress

MAX_CLASS_COUNT, PAPER_SEED_COUNT, FOLD_COUNT = 10, 5, 3


def encode_for_trees(values: np.ndarray, encoder: TableFeatureEncoder) -> np.ndarray:
    """Rank the categories, and impute missing values, because scikit-learn's trees reject an all-NaN column."""
    ranked_values = encoder.rank_categories(values)
    return np.where(np.isnan(ranked_values), np.finfo(np.float32).min, ranked_values)


def assign_folds(entities: Entities, row_count: int) -> np.ndarray:
    """Return each row's fold. An entity stays in one fold, so the classifier cannot memorize entities."""
    groups = np.arange(row_count) if entities is None else combine_codes(entities[:row_count])
    return (groups if groups.max() >= FOLD_COUNT - 1 else np.arange(row_count)) % FOLD_COUNT


def compute_detection_auc(
    rows: np.ndarray,
    real: np.ndarray,
    encoder: TableFeatureEncoder,
    row_entities: Entities = None,
    real_entities: Entities = None,
) -> float:
    """Return the ROC AUC of boosted trees that classify `rows` against as many `real` rows. Both must be shuffled."""
    row_count = min(len(rows), len(real))
    inputs, is_synthetic = (
        encode_for_trees(np.concatenate([real[:row_count], rows[:row_count]]), encoder),
        np.repeat([0, 1], row_count),
    )
    trees = ensemble.HistGradientBoostingClassifier(categorical_features=~encoder.is_numeric, random_state=0)
    folds = StratifiedKFold(FOLD_COUNT)  # Shuffling again with the same seed would restore a sorted file's order.
    if real_entities is not None:
        folds = PredefinedSplit(
            np.concatenate([assign_folds(real_entities, row_count), assign_folds(row_entities, row_count)])
        )
    return float(cross_val_score(trees, inputs, is_synthetic, cv=folds, scoring="roc_auc", error_score="raise").mean())


def is_regression(encoder: TableFeatureEncoder, target: int) -> bool:
    """Return whether the column at index `target` is numeric with more than two distinct values."""
    column = encoder.train_values[:, target]
    return bool(encoder.is_numeric[target]) and len(np.unique(column[~np.isnan(column)])) > 2


def drop_missing_targets(target: int, *tables: np.ndarray) -> list[np.ndarray]:
    """Return each table without the rows whose `target` column is missing."""
    return [values[~np.isnan(values[:, target])] for values in tables]


def compute_utility(rows: np.ndarray, real: np.ndarray, encoder: TableFeatureEncoder, target: int) -> dict[str, float]:
    """Fit boosted trees on `rows`, and return their R², or mean ROC AUC over classes, on `real`."""
    rows, real = drop_missing_targets(target, rows, real)
    classes, counts = np.unique(real[:, target], return_counts=True)
    if len(rows) < 2 or len(classes) < 2 or rows.shape[1] < 2:
        return {}
    x, x_real = (np.delete(encode_for_trees(values, encoder), target, 1) for values in (rows, real))
    options: dict[str, Any] = {"categorical_features": np.delete(~encoder.is_numeric, target), "random_state": 0}
    if is_regression(encoder, target):
        trees = ensemble.HistGradientBoostingRegressor(**options).fit(x, rows[:, target])
        return {"utility": float(metrics.r2_score(real[:, target], trees.predict(x_real)))}
    roc_aucs = []
    for label in classes[np.argsort(-counts)][: 1 if len(classes) == 2 else MAX_CLASS_COUNT]:
        y, probabilities = rows[:, target] == label, np.zeros(len(real))
        if 1 < y.sum() < len(y) - 1:
            probabilities = ensemble.HistGradientBoostingClassifier(**options).fit(x, y).predict_proba(x_real)[:, 1]
        roc_aucs.append(metrics.roc_auc_score(real[:, target] == label, probabilities))
    return {"utility": float(np.mean(roc_aucs))}


def evaluate_paper_classifiers(
    x: np.ndarray, y: np.ndarray, x_real: np.ndarray, y_real: np.ndarray, seed: int
) -> list[dict[str, float]]:
    """Fit the paper's four classifiers on (x, y), and return each one's F1 and ROC AUC on the real rows."""
    models = (
        tree.DecisionTreeClassifier(max_depth=20, random_state=seed),
        ensemble.AdaBoostClassifier(random_state=seed),
        svm.LinearSVC(random_state=seed),
        neural_network.MLPClassifier((50,), max_iter=50, random_state=seed),
    )
    classes, counts = np.unique(y_real, return_counts=True)
    results = []
    for model in models:
        predictions = model.fit(x, y).predict(x_real)
        scores = model.predict_proba(x_real) if hasattr(model, "predict_proba") else model.decision_function(x_real)
        class_scores = dict(zip(model.classes_, scores.T if scores.ndim == 2 else (-scores, scores), strict=True))
        roc_aucs = [metrics.roc_auc_score(y_real == label, class_scores.get(label, 0 * y_real)) for label in classes]
        if len(classes) == 2:
            positive = classes[counts.argmin()]
            f1 = {"paper_f1": metrics.f1_score(y_real == positive, predictions == positive)}
        else:
            f1 = {
                f"paper_f1_{average}": metrics.f1_score(y_real, predictions, average=average)
                for average in ("macro", "micro")
            }
        results.append(f1 | {"paper_auc": np.mean(roc_aucs)})
    return results


def evaluate_paper_regressors(
    x: np.ndarray, y: np.ndarray, x_real: np.ndarray, y_real: np.ndarray, seed: int
) -> list[dict[str, float]]:
    """Fit the paper's two regressors on (x, y), and return each one's R² and MSE on the real rows."""
    models = (
        linear_model.LinearRegression(),
        neural_network.MLPRegressor(hidden_layer_sizes=(100,), max_iter=50, random_state=seed),
    )
    model_predictions = [
        model.fit(x, (y - y.mean()) / y.std()).predict(x_real) * y.std() + y.mean() for model in models
    ]
    scorers = {"paper_r2": metrics.r2_score, "paper_mse": metrics.mean_squared_error}
    return [
        {name: scorer(y_real, predictions) for name, scorer in scorers.items()} for predictions in model_predictions
    ]


def compute_paper_utility(
    rows: np.ndarray, real: np.ndarray, encoder: TableFeatureEncoder, target: int
) -> dict[str, float]:
    """Average the scores of the paper's models (arXiv 2202.03636) over five seeds."""
    rows, real = drop_missing_targets(target, rows, real)
    if rows.shape[1] < 2 or min(len(np.unique(values[:, target])) for values in (rows, real)) < 2:
        return {}
    input_encoder = TableFeatureEncoder(
        np.delete(encoder.train_values, target, 1), np.delete(encoder.is_numeric, target)
    )
    x, x_real = (input_encoder.embed_rows(np.delete(values, target, 1)).double().numpy() for values in (rows, real))
    y, y_real, evaluate_models = rows[:, target], real[:, target], evaluate_paper_regressors
    if not is_regression(encoder, target):
        evaluate_models, labels = evaluate_paper_classifiers, np.unique(np.concatenate([y, y_real]))
        y, y_real = np.searchsorted(labels, y), np.searchsorted(labels, y_real)
    scores = defaultdict(list)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for seed in track_progress(range(PAPER_SEED_COUNT), PAPER_SEED_COUNT, "Fitting the paper's models"):
            for name, value in (
                pair for result in evaluate_models(x, y, x_real, y_real, seed) for pair in result.items()
            ):
                scores[name].append(value)
    return {name: float(np.mean(values)) for name, values in scores.items()}
