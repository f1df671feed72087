"""Memorization checks during training."""

from typing import TYPE_CHECKING

from flowzoo.data.base import ExampleData, get_example_data
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.memorization_check import MemorizationCheck, describe_copies
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import estimate_sample_cost
from flowzoo.methods.base import Method
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.precision import is_fast_bfloat16_run
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import EVALUATION_REMEDY, translate_memory_errors

if TYPE_CHECKING:
    from flowzoo.evaluation.evaluator import Evaluator

MIN_EPOCHS_TO_MEMORIZE = 16
MAX_EARLY_CHECK_COST = 0.25  # as a fraction of the training cost so far


class MemorizationMonitor:
    """Checks the models of one run for copies of its training examples."""

    def __init__(self, evaluator_class: "type[Evaluator]", data: ExampleData) -> None:
        self.evaluator_class, self.data = evaluator_class, data
        self.sample_count: int | None = None

    def get_check(self, method: Method) -> MemorizationCheck:
        """Return the check of the Trainer's DataModule, if it has one: the callback's `data` is validation data."""
        check = self.evaluator_class.get_memorization_check(get_example_data(method.trainer) or self.data)
        assert check is not None
        return check

    def get_sample_count(self, method: Method) -> int:
        """Return the number of samples in a check. It is computed once, because that takes a forward pass."""
        if self.sample_count is None:
            self.sample_count = self.get_check(method).choose_sample_count(method.sampler())
        return self.sample_count

    def is_early_check_due(self, method: Method) -> bool:
        """Return whether to check at this step. A small data set can be memorized before the first evaluation."""
        step = method.progress.step
        if step.bit_count() != 1 or not method.needs_data:
            return False
        example_count = step * method.batch_size
        if example_count < MIN_EPOCHS_TO_MEMORIZE * len(self.get_check(method).train):
            return False
        check_cost = self.get_sample_count(method) * estimate_sample_cost(method.sampler())
        return check_cost <= MAX_EARLY_CHECK_COST * example_count * method.forward_pass_count

    def check_model(self, method: Method, model: Sampler) -> EvaluationResult:
        """Return the memorization metrics of `model`."""
        check = self.get_check(method)
        if check.allows_bfloat16 and is_fast_bfloat16_run(method.trainer.precision, method.device):
            model = model.with_precision("bf16")
        return check.check_model(model, self.get_sample_count(method), method.distributed_context)

    @translate_memory_errors("evaluating", EVALUATION_REMEDY)
    def check_latest_model(self, method: Method) -> tuple[Sampler, EvaluationResult]:
        """Check the current EMA weights, log the metrics, and store the result for the report."""
        method.raise_if_non_finite()
        model = method.sampler()
        result = self.get_check(method).results[method.progress.step] = self.check_model(method, model)
        method.log_metrics(result.scores)
        return model, result


def log_copies(scores: dict[str, float], step: int, best: BestModelTracker) -> None:
    """Report that the model of `step` copies training examples, and which model is kept."""
    assert best.state is not None
    best_step, best_scores = best.state["step"], best.state["scores"]
    if is_copying(best_scores):
        logger.info(
            f"{describe_copies(scores)} at step {step:,}, and every earlier checked model copied too. "
            f"The kept model, of step {best_step:,}, has {best_scores['near_copies']:.0%}. Train on more examples."
        )
    else:
        logger.info(f"{describe_copies(scores)} at step {step:,}, so step {best_step:,} remains the best model.")
