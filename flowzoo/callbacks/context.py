"""The state that the callbacks of one run directory share."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from flowzoo.callbacks.evaluation import EvaluationCallback
from flowzoo.config.schema import Recipe
from flowzoo.data.base import ExampleData
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.methods.base import Method
from flowzoo.modalities.lookup import get_modality
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.reporting.reporter import Reporter
from flowzoo.training.precision import is_fast_bfloat16_run

CHECKPOINT_INTERVAL_SECONDS, DEFAULT_CHECKPOINT_COUNT = 600, 10
MIN_CHECKPOINT_INTERVAL_STEPS = 10  # Saving a large network takes about as long as a step.


@dataclass
class RunContext:
    """A run's components, and the schedule of its outputs. The schedule is the same on all ranks."""

    recipe: Recipe
    method: Method
    data: ExampleData | None
    evaluation: EvaluationCallback | None
    directory: Path = field(init=False)  # set in the Trainer's `setup` hook, once the ranks can communicate

    @cached_property
    def reporter(self) -> Reporter:
        """The reporter of the run's modality, or the base reporter if the model generates no samples."""
        method, train_dataset = self.method, self.data.train_dataset if self.data else None
        use_bfloat16 = is_fast_bfloat16_run(method.trainer.precision, method.device)
        is_generative = method.generator.task == "generation"
        reporter_class: type[Reporter] = get_modality(method.space).get_reporter_class() if is_generative else Reporter
        reporter = reporter_class(method.sampler(), train_dataset, use_bfloat16)
        reporter.memorization_check = self.memorization_check
        return reporter

    @property
    def memorization_check(self) -> MemorizationCheck | None:
        """The run's search for copies of training examples, if it has data and its modality has one."""
        evaluator_class = get_modality(self.method.space).get_evaluator_class()
        return evaluator_class.get_memorization_check(self.data) if self.data else None

    @property
    def is_checkpoint_due(self) -> bool:
        """Whether this step ends a checkpoint interval, or the run was asked to stop."""
        progress, save_every = self.method.progress, self.recipe.train.save_every
        count = min(max(progress.estimate_step_count() // MIN_CHECKPOINT_INTERVAL_STEPS, 1), DEFAULT_CHECKPOINT_COUNT)
        if self.method.trainer.should_stop or progress.is_interval_boundary(save_every, count):
            return True
        interval = CHECKPOINT_INTERVAL_SECONDS
        return not save_every and progress.seconds // interval > progress.seconds_before // interval

    @property
    def is_preview_due(self) -> bool:
        """Whether this step was evaluated, or is the last."""
        progress = self.method.progress
        return progress.is_finished or (
            self.evaluation is not None and self.evaluation.last_evaluated_step == progress.step
        )

    @property
    def is_save_due(self) -> bool:
        """Whether this step saves `last.ckpt`, the model directory and `metrics.csv`."""
        return self.is_preview_due or self.is_checkpoint_due

    def get_selected_model(self) -> Sampler:
        """Return the best model so far, or the latest if none was evaluated."""
        latest = self.method.sampler()
        return self.evaluation.best.get_best_model(latest) if self.evaluation else latest
