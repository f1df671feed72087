"""The metrics of tables, in display order."""

from dataclasses import replace

from flowzoo.evaluation.metric_specs import VALIDATION_LOSS, MetricSpec, get_metric_spec, register_metrics

CLASSIFIER_CHART = "Detection and utility"
CLASSIFIER_MEAN, REGRESSOR_MEAN = "the mean of four classifiers", "the mean of two regressors"


def add_description(key: str, description: str) -> MetricSpec:
    """Return the spec of a metric that other modalities compute too, with its description for tables."""
    return replace(get_metric_spec(key), description=description)


TABLE_METRICS = register_metrics(
    MetricSpec("shape_error", "shape error", description="the error of each column's distribution; lower is better"),
    MetricSpec("pair_error", "pair error", description="the same for pairs of columns"),
    add_description("precision", "the fraction of rows inside the real rows' manifold"),
    add_description("recall", "the fraction of real rows that are covered"),
    MetricSpec(
        "detection", "detection", False, CLASSIFIER_CHART, "ROC AUC of boosted trees, against real rows; 0.5 is ideal"
    ),
    MetricSpec("utility", "utility", True, CLASSIFIER_CHART, "ROC AUC or R² on real rows, of trees fitted on these"),
    MetricSpec("paper_f1", "F1, as in the paper", True, description=CLASSIFIER_MEAN),
    MetricSpec("paper_f1_macro", "macro F1, as in the paper", True, description=CLASSIFIER_MEAN),
    MetricSpec("paper_f1_micro", "micro F1, as in the paper", True, description=CLASSIFIER_MEAN),
    MetricSpec("paper_auc", "ROC AUC, as in the paper", True, description=CLASSIFIER_MEAN),
    MetricSpec("paper_r2", "R², as in the paper", True, description=REGRESSOR_MEAN),
    MetricSpec("paper_mse", "MSE, as in the paper", description=REGRESSOR_MEAN),
    MetricSpec("distance", "real–fake distance", True, description="the mean distance to the nearest training row"),
    MetricSpec(
        "closer_to_train",
        "closer to train",
        description="the fraction nearer to training rows than to validation rows; 0.5 is ideal",
    ),
    add_description("near_copies", "the fraction nearer to a training row than 95% of validation rows; 0.05 is ideal"),
    MetricSpec("membership", "membership", description="ROC AUC of membership inference by distance; 0.5 is no leak"),
    VALIDATION_LOSS,
    MetricSpec(
        "copied_entities",
        "copied entities",
        description="the fraction with a training entity's identifying values; 0 is ideal",
    ),
)
