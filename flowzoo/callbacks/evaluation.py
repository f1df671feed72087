"""The callbacks that evaluate the EMA weights during training and keep the best model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from flowzoo.callbacks.dict_examples import convert_dict_examples
from flowzoo.callbacks.image_logging import log_image
from flowzoo.data.base import get_example_data
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.evaluation.evaluator import Evaluator
from flowzoo.evaluation.schedule import EvaluationSchedule
from flowzoo.evaluation.validator import ValidationOptions, ValidationState, Validator
from flowzoo.methods.base import Method
from flowzoo.modalities.evaluators import get_evaluator_class
from flowzoo.modalities.lookup import get_modality
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.lora import copy_stored_weights
from flowzoo.reporting.reporter import Reporter
from flowzoo.utils.errors import FlowzooError
from flowzoo.zoo.scorers import load_scorer


class EvaluationCallback(Callback):
    """Logs the metrics of the model's modality during training, and keeps the best model.

    For images and arrays these are the Fréchet distance, KID, precision, recall, the memorization metrics and the
    validation loss. The callback is independent of Lightning's validation loop.

    Args:
        data: The real examples: a flowzoo DataModule, a path, an array, a Dataset or a DataLoader. By default, the
            validation split of the Trainer's DataModule.
        features: The name of a feature extractor, or a module. A module gets images of shape
            (batch_size, channels, height, width) in [0, 1], and arrays in their original units.
        weights: A state dict file for the named feature extractor.
        n: The number of samples in each evaluation.
        every: The number of optimizer steps between evaluations. The defaults of `n` and `every` limit evaluation to
            about 10% of the training FLOPs.
        scorer: An image-text model, which adds the agreement of samples with their prompts.
        log_samples: Whether each evaluation sends a sample preview to the Trainer's loggers.
        precision: 32, or "bf16" to sample and extract features in mixed bfloat16, with images resized on the device.
    """

    def __init__(
        self,
        data: Any = None,
        features: str | nn.Module | None = None,
        weights: str | Path | None = None,
        n: int | None = None,
        every: int | None = None,
        scorer: str | Path | None = None,
        log_samples: bool = True,
        precision: str | int = 32,
    ) -> None:
        self.data, self.log_samples = data, log_samples
        self.options = ValidationOptions(
            features, weights, n, every, load_scorer(scorer) if scorer else None, precision
        )
        self.state = ValidationState()
        self.method: Method | None = None
        self.validator: Validator | None = None
        self.reporter: Reporter | None = None
        self.last_evaluated_step, self.batch_start_step = -1, 0

    @property
    def best(self) -> BestModelTracker:
        """The tracker of the best model."""
        return self.state.best

    @property
    def schedule(self) -> EvaluationSchedule | None:
        """The FLOP-budgeted schedule, if the validator has built one."""
        return self.state.schedule

    @property
    def evaluator(self) -> Evaluator | None:
        """The evaluator, if the validator has built one."""
        return self.validator.evaluator if self.validator else None

    def prepare_validator(self, method: Method) -> Validator:
        """Read the data and load the feature extractor, on the first call. Call it before `fit` to fail early."""
        if self.validator is None:
            if self.data is None:
                raise FlowzooError(
                    f"{type(self).__name__} needs real examples: a flowzoo DataModule, or `data`; got `data`=None."
                )
            if self.options.scorer and not method.space.text:
                raise FlowzooError("`scorer` compares samples with their prompts, but the model takes no prompts.")
            data = convert_dict_examples(self.data)
            self.validator = get_evaluator_class(method).create_validator(method, data, self.options)
        return self.validator

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, Method):
            raise FlowzooError(
                f"{type(self).__name__} requires a flowzoo.Method, got {type(pl_module).__name__}. "
                "For other modules, use flowzoo.ImageScores."
            )
        self.method = pl_module

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        assert self.method is not None
        self.batch_start_step = self.method.progress.step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self.method is not None
        method, step = self.method, self.method.progress.step
        if step == self.batch_start_step:  # With `accumulate_grad_batches`, this batch took no optimizer step.
            return
        if self.data is None:
            self.data = get_example_data(trainer)
        validator = self.prepare_validator(method)
        if validator.validate_if_due(method, self.state):
            self.last_evaluated_step = step
            if self.log_samples and trainer.is_global_zero and trainer.loggers:
                self.log_preview(trainer, method.sampler(), validator)

    def log_preview(self, trainer: Trainer, model: Sampler, validator: Validator) -> None:
        """Send a preview of `model` to the Trainer's loggers, if its modality renders one."""
        if self.reporter is None:
            self.reporter = get_modality(model.space).get_reporter_class()(model, validator.data.train_dataset)
        if png := self.reporter.render_preview(model):
            log_image(trainer.loggers, png, model.metadata.step)

    def best_model(self) -> Sampler:
        """Return a copy of the best model so far, or of the latest if none was evaluated."""
        if self.method is None:
            raise FlowzooError("best_model() requires that the callback has been passed to a Trainer's fit().")
        model = self.best.get_best_model(self.method.sampler())
        return replace(model, generator=copy_stored_weights(model.generator))

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": self.schedule and self.schedule.to_state(),
            "budget": self.state.budget,
            "best": self.best.state,
            "criterion": self.best.criterion,
            "limits": self.best.max_costs,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        best = BestModelTracker(state_dict["criterion"], state_dict["limits"], state_dict["best"])
        schedule = EvaluationSchedule.from_state(state_dict["plan"]) if state_dict["plan"] else None
        self.state = ValidationState(best, schedule, state_dict["budget"])


class RetrievalCallback(EvaluationCallback):
    """Evaluates a contrastive model on `n` validation images every `every` steps, and keeps the best model.

    It behaves as `EvaluationCallback` does for such a model, and has its own key in checkpoints.
    """
