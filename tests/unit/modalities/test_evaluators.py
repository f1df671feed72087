"""Training, `evaluate` and model selection use only the `Evaluator` protocol."""

import csv
from pathlib import Path

import numpy as np
import pytest

import flowzoo
from flowzoo.evaluation.metric_specs import METRIC_SPECS
from flowzoo.modalities.array.modality import ArrayModality
from flowzoo.tools.model_selector import ModelSelector
from tests.support.runs import TINY

POINTS = np.random.default_rng(0).normal(3, 2, size=(400, 2))


class SpreadEvaluator(flowzoo.ExampleEvaluator):
    """Ranks models by a custom metric for which higher is better."""

    def compute_metrics(self, features):
        return super().compute_metrics(features) | {"spread": float(features.std(0).mean())}

    def get_criterion(self, sample_count):
        return "spread"


@pytest.fixture
def spread_evaluator(monkeypatch):
    monkeypatch.setattr(ArrayModality, "get_evaluator_class", lambda self: SpreadEvaluator)
    flowzoo.register_metrics(flowzoo.MetricSpec("spread", "mean std", higher_is_better=True, chart="Spread"))
    yield
    del METRIC_SPECS["spread"]


def test_subclass_metric_is_computed_on_standardized_samples(spread_evaluator):
    samples = POINTS[:100] / 2
    scores = flowzoo.evaluate(samples, data=POINTS, report="report.html")
    assert scores["spread"] == pytest.approx((samples.std(0, ddof=1) / POINTS.std(0)).mean(), rel=0.01)
    assert "mean std" in Path("report.html").read_text()


def test_subclass_criterion_selects_model_in_training_and_in_model_selector(spread_evaluator):
    overrides = {"train.steps": 6, "train.lr": 0.05, "eval.n": 64, "eval.every": 2, "sample.steps": 1}
    run = flowzoo.train("tensors", TINY | overrides, data=POINTS)
    with (run / "metrics.csv").open() as file:
        spreads = {int(row["step"]): float(row["spread"]) for row in csv.DictReader(file) if row["spread"]}
    model = flowzoo.load(run)
    assert list(spreads) == [2, 4, 6] and model.metadata.step == max(spreads, key=spreads.get) != 6
    selector = ModelSelector([model], sample_count=64)
    assert selector.title == "negative mean std" and selector(model) == pytest.approx(-spreads[model.metadata.step])


def test_format_error_names_the_argument_instead_of_its_temporary_file():
    images = np.zeros((40, 8, 8, 3), np.uint8)
    with pytest.raises(flowzoo.FlowzooError, match=r"^The real data in memory is read as 'tensors'"):
        flowzoo.evaluate(images, data=images / 255, features="pixels")
    with pytest.raises(flowzoo.FlowzooError, match="`data` contains images"):
        flowzoo.evaluate(images / 255, data=images, features="pixels")
