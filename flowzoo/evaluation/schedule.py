"""The evaluation budget of a run. Cost is counted in FLOPs, not seconds, so the schedule is deterministic."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.models.sampling.sampler import Sampler

BUDGET_FRACTION = 0.1
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, MAX_REFERENCE_COUNT = 128, 2048, 5000
MIN_EVALUATION_COUNT, MAX_EVALUATION_COUNT = 4, 10
SAMPLE_COUNT_MULTIPLE = 64
MAX_PREVIEW_COUNT = 64
PREVIEW_FLOPS, DEFAULT_PREVIEW_FLOPS = {"cpu": 4e12, "mps": 1e14}, 1e15
MIN_LOSS_COUNT = 16
# In the order of the schedule's fields. Older checkpoints lack the last.
CHECKPOINT_KEYS = ("n", "real", "rounds", "spare", "feature_cost", "loss_count")
FORWARD_FLOPS: WeakKeyDictionary[nn.Module, dict[tuple[int, ...], int]] = WeakKeyDictionary()  # by noise shape


@dataclass(frozen=True)
class EvaluationSchedule:
    """The size and number of a run's evaluations. Costs are in forward passes of the model's network.

    Attributes:
        sample_count: The samples in each evaluation; 0 if the budget covers only the validation loss.
        reference_count: The maximum number of real examples.
        evaluation_count: The number of evaluations in the run.
        teacher_budget: The cost reserved for the comparison with the teacher.
        feature_cost: The cost of decoding one sample and extracting its features.
        max_loss_count: The maximum number of examples in the validation loss, or None for the evaluator's default.
    """

    sample_count: int
    reference_count: int
    evaluation_count: int
    teacher_budget: float
    feature_cost: float
    max_loss_count: int | None = None

    def to_state(self) -> dict[str, Any]:
        """Return the fields that are set, under their checkpoint keys."""
        return {key: value for key, value in zip(CHECKPOINT_KEYS, astuple(self), strict=True) if value is not None}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `to_state`."""
        return cls(*(state[key] for key in CHECKPOINT_KEYS if key in state))


def estimate_sample_cost(model: Sampler) -> int:
    """Return the number of forward passes for one sample."""
    return model.sampling.estimate_nfe() * (1 if model.sampling.guidance == 1 else 2)


def count_flops(function: Callable[[], object]) -> int:
    """Call `function` and return its FLOP count."""
    with FlopCounterMode(display=False) as counter:
        function()
    return int(counter.get_total_flops())


def count_model_flops(model: Sampler) -> tuple[int, int]:
    """Return the FLOPs of one forward pass for one sample, and of decoding that sample."""
    counts, shape = FORWARD_FLOPS.setdefault(model.generator, {}), tuple(model.noise_shape)
    if shape not in counts:
        one_step_model, condition = model.with_sampling_config("euler", 1, 1.0), model.space.build_null_condition(1)
        counts[shape] = count_flops(lambda: one_step_model.generate_encoded(torch.zeros(1, *shape), condition))
    return max(counts[shape], 1), model.space.codec.decode_flops


def compute_feature_cost(model: Sampler, extractor: FeatureExtractor) -> float:
    """Return the cost of decoding one sample and extracting its features, in forward passes of the network."""
    forward_flops, decode_flops = count_model_flops(model)
    example = np.zeros((1, *model.space.example_shape), np.uint8)
    return (decode_flops + count_flops(lambda: extractor(example, model.device))) / forward_flops


def choose_preview_count(model: Sampler) -> int:
    """Return the number of samples in a preview: 64, 16 or 4, by the FLOP budget of the model's device."""
    forward_flops, decode_flops = count_model_flops(model)
    sample_flops = forward_flops * estimate_sample_cost(model) + decode_flops
    max_count = PREVIEW_FLOPS.get(model.device.type, DEFAULT_PREVIEW_FLOPS) / sample_flops
    return next((count for count in (MAX_PREVIEW_COUNT, 16) if count <= max_count), 4)


def choose_loss_count(model: Sampler, budget: float) -> int:
    """Return the maximum number of examples in a validation loss. It may exceed `budget` if the network is small."""
    negligible_flops = PREVIEW_FLOPS.get(model.device.type, DEFAULT_PREVIEW_FLOPS) / 16
    return int(max(budget, negligible_flops / count_model_flops(model)[0], MIN_LOSS_COUNT))


def build_schedule(
    model: Sampler,
    extractor: FeatureExtractor,
    training_cost: float,
    reference_count: int,
    sample_count: int | None,
    evaluation_count: int | None,
    has_teacher: bool,
) -> EvaluationSchedule:
    """Fit evaluation into `BUDGET_FRACTION` of `training_cost`, the forward passes of the run.

    A given `sample_count` is kept. A given `evaluation_count` only determines the default sample count.
    """
    sample_cost, feature_cost = estimate_sample_cost(model), compute_feature_cost(model, extractor)
    preview_cost = choose_preview_count(model) * sample_cost
    budget = BUDGET_FRACTION * training_cost
    teacher_budget = budget / 2 if has_teacher else 0.0
    budget -= teacher_budget
    reference_count = min(reference_count, max(sample_count or 0, MAX_REFERENCE_COUNT))
    if sample_count is None:
        if feature_cost:
            reference_count = min(reference_count, max(int(budget / 4 / feature_cost), MIN_SAMPLE_COUNT))
        evaluation_budget = (budget - reference_count * feature_cost) / (evaluation_count or MIN_EVALUATION_COUNT)
        max_count = int((evaluation_budget - preview_cost) / (sample_cost + feature_cost))
        sample_limit = MAX_REFERENCE_COUNT if model.device.type == "cuda" else MAX_SAMPLE_COUNT
        sample_count = min(max_count // SAMPLE_COUNT_MULTIPLE * SAMPLE_COUNT_MULTIPLE, sample_limit)
        if sample_count < MIN_SAMPLE_COUNT:
            # If eval.every is set, use `MIN_SAMPLE_COUNT` even when it exceeds the budget.
            sample_count = MIN_SAMPLE_COUNT if evaluation_count else 0
    evaluation_cost = sample_count * (sample_cost + feature_cost) + preview_cost
    reference_cost = reference_count * feature_cost if sample_count else 0
    evaluation_count = min(max(int((budget - reference_cost) / evaluation_cost), 1), MAX_EVALUATION_COUNT)
    loss_count = choose_loss_count(model, budget / 2 / evaluation_count)
    return EvaluationSchedule(sample_count, reference_count, evaluation_count, teacher_budget, feature_cost, loss_count)
