"""Best-model selection by `BestModelTracker`."""

import pytest
import torch

import flowzoo
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.one_step import OneStepGenerator
from flowzoo.models.metadata import ModelMetadata


def build_model(step):
    """Return a model whose only weight equals `step`."""
    net = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    net.weight.fill_(step)
    space = flowzoo.Space(flowzoo.Pixels((1, 1, 1)))
    return flowzoo.Sampler(OneStepGenerator(net), space, SamplingConfig(steps=1), metadata=ModelMetadata(step=step))


@pytest.mark.parametrize(
    ("criterion", "values", "tolerance", "expected_step"),
    [
        ("kid", [3, 1, 2, 4], 0, 1),
        ("image_to_text", [1, 4, 3, 2], 0, 1),
        ("kid", [1.0, 1.4, 1.8, 2.2], 0.5, 1),  # The tolerance does not accumulate.
        ("unregistered", [2, 3, 1, 4], 0, 2),
        (None, [1, 2, 3, 4], 0, 3),
    ],
)
def test_tracker_restores_latest_model_within_tolerance_of_best(criterion, values, tolerance, expected_step):
    tracker = BestModelTracker(criterion)
    for step, value in enumerate(values):
        tracker.update_best(build_model(step), {"scores": {criterion or "kid": value}}, tolerance)
    best = tracker.get_best_model(build_model(3))
    assert best.metadata.step == best.generator.net.weight.item() == expected_step
    assert list(best.metadata.scores.values()) == [values[expected_step]]


@pytest.mark.parametrize(("fractions", "expected_step"), [([0.0, 0.1, 0.9], 1), ([0.5, 0.55, 0.9], 1), ([0.9, 0.5], 1)])
def test_fallback_is_not_replaced_by_model_with_more_copies(fractions, expected_step):
    tracker = BestModelTracker()
    for step, fraction in enumerate(fractions):
        tracker.update_fallback(build_model(step), {"scores": {"near_copies": fraction}})
    assert tracker.state["step"] == expected_step
