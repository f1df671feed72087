"""The display and ranking properties of each metric."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricSpec:
    """The properties of one metric.

    Attributes:
        key: The metric's name in results, `--json` output and `metrics.csv`.
        title: Its name in tables and chart legends.
        higher_is_better: Whether models rank by the largest value.
        chart: The title of the training chart that plots it, or None. Metrics with equal titles share a chart.
        description: A one-line explanation for reports.
    """

    key: str
    title: str
    higher_is_better: bool = False
    chart: str | None = None
    description: str = ""

    def to_cost(self, value: float) -> float:
        """Return `value` with the sign for which lower is better."""
        return -value if self.higher_is_better else value


METRIC_SPECS: dict[str, MetricSpec] = {}  # by key, in display order


def register_metrics(*specs: MetricSpec) -> tuple[MetricSpec, ...]:
    """Add `specs` to the metrics that tables and charts show, and return them. A key keeps its first spec."""
    for spec in specs:
        METRIC_SPECS.setdefault(spec.key, spec)
    return specs


def get_metric_spec(key: str) -> MetricSpec:
    """Return the spec of `key`. An unregistered metric is titled by its key, and lower is better."""
    return METRIC_SPECS.get(key) or MetricSpec(key, key)


def group_metrics_by_chart() -> dict[str, list[MetricSpec]]:
    """Return the specs of each training chart by its title. The loss chart is first."""
    charts: dict[str, list[MetricSpec]] = {LOSS_CHART: []}
    for spec in METRIC_SPECS.values():
        if spec.chart:
            charts.setdefault(spec.chart, []).append(spec)
    return charts


LOSS_CHART, RETRIEVAL_CHART = "Loss", "Retrieval and zero-shot accuracy"
VALIDATION_LOSS = MetricSpec("holdout_loss", "validation loss", chart=LOSS_CHART)

register_metrics(
    MetricSpec("loss", "loss", chart=LOSS_CHART),
    MetricSpec("regression_loss", "regression loss", chart="Teacher regression loss"),
    MetricSpec("fake_loss", "fake score loss", chart="Fake score loss"),
    MetricSpec("generator_loss", "generator loss", chart="Generator loss"),
    MetricSpec("autoencoder_loss", "autoencoder loss", chart="Autoencoder loss"),
    MetricSpec("critic_loss", "critic loss", chart="Critic loss"),
    MetricSpec("density_loss", "density loss", chart="Density loss"),
    MetricSpec("fid", "FID", chart="Fréchet distance"),
    MetricSpec("fd", "FD", chart="Fréchet distance"),
    MetricSpec("kid", "KID", chart="KID"),
    MetricSpec("inception_score", "IS", True),
    MetricSpec("precision", "precision", True, "Precision and recall"),
    MetricSpec("recall", "recall", True, "Precision and recall"),
    MetricSpec("density", "density", True),
    MetricSpec("coverage", "coverage", True),
    MetricSpec("agreement", "prompt agreement", True, "Prompt agreement"),
    MetricSpec("zero_shot", "zero-shot accuracy", True, RETRIEVAL_CHART),
    MetricSpec("image_to_text", "image to text, top 1", True, RETRIEVAL_CHART),
    MetricSpec("image_to_text_5", "image to text, top 5", True),
    MetricSpec("text_to_image", "text to image, top 1", True, RETRIEVAL_CHART),
    MetricSpec("text_to_image_5", "text to image, top 5", True),
    MetricSpec("novelty", "novelty", True),
    MetricSpec("near_copies", "near copies", chart="Near copies"),
    MetricSpec("point_mass_fraction", "expected copies"),
    VALIDATION_LOSS,
    MetricSpec("lr", "learning rate", chart="Learning rate"),
)
