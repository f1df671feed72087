"""The evaluation schedule of a table's training run."""

from typing import TYPE_CHECKING

from flowzoo.data.base import ExampleData
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.evaluation.metric_specs import VALIDATION_LOSS
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import MAX_REFERENCE_COUNT
from flowzoo.evaluation.validation_loss import compute_validation_loss
from flowzoo.evaluation.validator import ValidationOptions, ValidationState, Validator
from flowzoo.methods.base import Method
from flowzoo.modalities.table.plateau import (
    MIN_SELECTABLE_STEP,
    compute_loss_tolerance,
    has_plateaued,
    is_loss_check_step,
)
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.progress import ProgressTask

if TYPE_CHECKING:
    from flowzoo.modalities.table.evaluator import TableEvaluator

MAX_LOSS_ROWS, LOSS_BATCH_SIZE = 8192, 1024
SELECTION_INTERVAL_COUNT = 30  # evaluations in a run that selects its model by a sample metric


class TableValidator(Validator):
    """Computes the validation loss often, because small tables overfit early, and the sample metrics rarely."""

    evaluator: "TableEvaluator | None"

    def __init__(
        self, evaluator: "TableEvaluator | None", method: Method, data: ExampleData, options: ValidationOptions
    ) -> None:
        super().__init__(data, options)
        if method.settings.has_plateau_budget and data.validation_dataset is None:
            raise FlowzooError(
                "train.plateau requires validation rows, but the validation split is empty. Set train.steps."
            )
        self.evaluator = evaluator
        if evaluator and evaluator.unsupported_reason:
            logger.info(evaluator.unsupported_reason)

    def validate_if_due(self, method: Method, state: ValidationState) -> bool:
        progress, interval_steps = method.progress, self.options.interval_steps
        # Early in a GAN's run, rows collapse to the mean but can still have high utility, so they are not evaluated.
        is_enabled = bool(interval_steps or (method.selects_by_sample_metric and progress.fraction > 0.5))
        is_scheduled = is_enabled and progress.is_interval_boundary(interval_steps, SELECTION_INTERVAL_COUNT)
        if not (is_scheduled or progress.is_finished or is_loss_check_step(progress.step)):
            return False
        method.raise_if_non_finite()
        has_loss = self.validate_loss(method, state.best)
        if not ((is_scheduled or progress.is_finished) and self.evaluator and not self.evaluator.unsupported_reason):
            return False
        self.evaluate_samples(self.evaluator, method, state.best, selects_by_loss=has_loss)
        return True

    def validate_loss(self, method: Method, best: BestModelTracker) -> bool:
        """Log the validation loss, update `best`, and start the final decay at a plateau. False if there is no loss."""
        progress, config = method.progress, method.settings
        if not (scores := compute_validation_loss(method, self.data, MAX_LOSS_ROWS, LOSS_BATCH_SIZE)):
            return False
        best.criterion = VALIDATION_LOSS.key
        method.log_metrics(scores)
        if progress.step >= MIN_SELECTABLE_STEP or progress.is_finished:
            best.update_best(method.sampler(), {"scores": scores}, compute_loss_tolerance(method.history))
        steps_per_epoch = len(self.data.train_dataset) / method.batch_size
        is_open_ended = config.has_plateau_budget and not progress.steps
        if is_open_ended and has_plateaued(method.history, config.plateau or 0, steps_per_epoch):
            progress.start_lr_decay(config.decay)
            method.trainer.should_stop |= progress.is_finished
        return True

    @ProgressTask("Scoring")
    def evaluate_samples(
        self, evaluator: "TableEvaluator", method: Method, best: BestModelTracker, selects_by_loss: bool
    ) -> None:
        """Compute the sample metrics of the latest model, or at the end those of the model that the loss selected."""
        model, row_count = method.sampler(), self.options.sample_count or MAX_REFERENCE_COUNT
        if selects_by_loss and method.progress.is_finished:
            model = best.get_best_model(model)
        result: EvaluationResult = method.distributed_context.run_on_rank_zero(
            lambda: evaluator.evaluate_model(model, row_count)
        )
        if model.metadata.step == method.progress.step:
            method.log_metrics(result.scores)
        if not selects_by_loss:
            if method.selects_by_sample_metric:
                best.criterion = "utility" if "utility" in result.scores else evaluator.get_criterion(row_count)
            best.update_best(model, result.to_metadata())
        elif best.state and best.state["step"] == model.metadata.step:
            best.state |= result.to_metadata() | {"scores": result.scores | best.state["scores"]}
