"""Validators decide at which training steps an evaluator runs, and which model is the best."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from flowzoo.data.datasets import ArrayDataset
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.schedule import MIN_EVALUATION_COUNT, EvaluationSchedule
from flowzoo.models.sampling.scorer import ImageTextScorer
from flowzoo.utils.errors import FlowzooError

if TYPE_CHECKING:
    from flowzoo.data.base import ExampleData
    from flowzoo.evaluation.evaluator import Evaluator
    from flowzoo.methods.base import Method

DEFAULT_SAMPLE_COUNT = 1000


@dataclass(frozen=True)
class ValidationOptions:
    """The arguments of `EvaluationCallback`, which documents them."""

    features: str | nn.Module | None = None
    weights: str | Path | None = None
    sample_count: int | None = None
    interval_steps: int | None = None
    scorer: ImageTextScorer | None = None
    precision: str | int = 32

    def reject_features(self, reason: str) -> None:
        """Raise if a feature extractor, a scorer or a precision was requested. `reason` starts the message."""
        for name in ("features", "weights", "scorer", "precision"):
            if str(getattr(self, name)) != str(getattr(ValidationOptions, name)):
                raise FlowzooError(f"{reason}, so `{name}` (eval.{name} in a recipe) must not be set.")


@dataclass
class ValidationState:
    """The part of validation that checkpoints store."""

    best: BestModelTracker = field(default_factory=BestModelTracker)
    schedule: EvaluationSchedule | None = None
    budget: list[float | None] = field(default_factory=list)  # the steps and minutes that `schedule` was made for


class Validator(ABC):
    """Runs an evaluator during training. All ranks must make the same calls.

    Attributes:
        data: The DataModule of the real examples.
        evaluator: None until it is first needed, or if only the loss is validated.
        feature_extractor: The feature extractor, if the metrics use one.
        feature_source: The name or module that `feature_extractor` was built from.
    """

    evaluator: "Evaluator | None" = None
    feature_extractor: FeatureExtractor | None = None
    feature_source: str | nn.Module | None = None

    def __init__(self, data: "ExampleData", options: ValidationOptions) -> None:
        self.data, self.options = data, options

    @abstractmethod
    def validate_if_due(self, method: "Method", state: ValidationState) -> bool:
        """Log the metrics that are due after this step, update `state`, and return whether the model was evaluated."""


class PeriodicValidator(Validator):
    """Evaluates on rank 0 every `interval_steps`, or `MIN_EVALUATION_COUNT` times, and at the end."""

    evaluator: "Evaluator"

    def __init__(
        self, evaluator_class: "type[Evaluator]", method: "Method", data: "ExampleData", options: ValidationOptions
    ) -> None:
        super().__init__(data, options)
        self.sample_count = options.sample_count or DEFAULT_SAMPLE_COUNT
        self.evaluator = evaluator_class.from_datamodule(data, [method.sampler()], self.sample_count)

    def validate_if_due(self, method: "Method", state: ValidationState) -> bool:
        criterion = state.best.criterion = self.evaluator.get_criterion(self.sample_count)
        if not (
            method.progress.is_interval_boundary(self.options.interval_steps, MIN_EVALUATION_COUNT)
            or method.progress.is_finished
        ):
            return False
        method.raise_if_non_finite()
        model = method.sampler()
        result = method.distributed_context.run_on_rank_zero(
            lambda: self.evaluator.evaluate_model(model, self.sample_count)
        )
        method.log_metrics(result.scores)
        state.best.update_best(model, result.to_metadata(), self.evaluator.get_tolerance(result, criterion))
        return True


def get_reference_dataset(data: "ExampleData") -> ArrayDataset:
    """Return the validation split, or the training split if there is no validation split."""
    return data.validation_dataset or data.train_dataset
