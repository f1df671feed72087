"""Feature-space metrics during training, within a FLOP budget."""

import math
from dataclasses import replace

from torch import nn

from flowzoo.data.base import ExampleData
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.evaluation.feature_evaluator import FeatureEvaluator
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.features.factory import build_feature_extractor
from flowzoo.evaluation.features.independence import is_trained_against
from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.memorization_monitor import MemorizationMonitor, log_copies
from flowzoo.evaluation.metric_specs import get_metric_spec
from flowzoo.evaluation.metrics.scores import MIN_EXAMPLE_COUNT
from flowzoo.evaluation.result import EvaluationResult
from flowzoo.evaluation.schedule import BUDGET_FRACTION, EvaluationSchedule, build_schedule
from flowzoo.evaluation.validation_loss import compute_validation_loss
from flowzoo.evaluation.validator import ValidationOptions, ValidationState, Validator, get_reference_dataset
from flowzoo.methods.base import Method
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.logs import logger
from flowzoo.utils.memory import EVALUATION_REMEDY, translate_memory_errors
from flowzoo.utils.progress import ProgressTask

MIN_SCHEDULE_PROGRESS = 0.05  # From this progress on, a budget in minutes can be converted to steps.
LOSS_BATCH_SIZE = 64


class FeatureValidator(Validator):
    """Logs the feature metrics, the validation loss and the memorization metrics. A model that copies is not ranked."""

    evaluator: FeatureEvaluator | None
    feature_extractor: FeatureExtractor

    def __init__(
        self,
        evaluator_class: type[FeatureEvaluator],
        method: Method,
        data: ExampleData,
        options: ValidationOptions,
        feature_source: str | nn.Module,
    ) -> None:
        super().__init__(data, options)
        space = method.space
        if (shape := data.train_dataset.shape) != space.example_shape:
            raise FlowzooError(f"The examples in `data` have shape {shape}, expected {space.example_shape}.")
        self.evaluator_class, self.feature_source = evaluator_class, feature_source
        self.feature_extractor = build_feature_extractor(feature_source, options.weights, space.example_codec)
        if method.sampler().with_precision(options.precision).precision == "bf16":
            self.feature_extractor.enable_fast_protocol()
        if is_trained_against(self.feature_extractor, [method.metadata]):
            raise FlowzooError(
                f"The model is trained against {self.feature_extractor.name}, so that network cannot score it. "
                "Set eval.features to another network, or leave it unset."
            )
        self.monitor = MemorizationMonitor(evaluator_class, data)

    def validate_if_due(self, method: Method, state: ValidationState) -> bool:
        if self.is_evaluation_due(method, state) or method.progress.is_finished:
            self.evaluate_latest_model(method, state.best, self.update_schedule(method, state))
            return True
        if not state.best.criterion and self.monitor.is_early_check_due(method):
            model, result = self.monitor.check_latest_model(method)
            state.best.update_fallback(model, result.to_metadata())
        return False

    def is_evaluation_due(self, method: Method, state: ValidationState) -> bool:
        """Return whether this step ends an evaluation interval."""
        progress = method.progress
        if self.options.interval_steps:
            return progress.is_interval_boundary(self.options.interval_steps, 0)
        if not (progress.steps or progress.minutes):
            raise FlowzooError("Training has no step or time limit, so EvaluationCallback requires `every`.")
        if progress.fraction < MIN_SCHEDULE_PROGRESS:
            return False
        return progress.is_interval_boundary(None, self.update_schedule(method, state).evaluation_count)

    def update_schedule(self, method: Method, state: ValidationState) -> EvaluationSchedule:
        """Build the schedule if the training budget is new, and the evaluator on the first call."""
        budget = [method.progress.steps, method.progress.minutes]
        if state.schedule is None or state.budget != budget:
            state.schedule, state.budget = self.plan_evaluations(method, state.schedule), budget
        if self.evaluator is None:
            self.evaluator = self.evaluator_class(
                self.feature_extractor,
                get_reference_dataset(self.data).subsample(state.schedule.reference_count),
                self.monitor.get_check(method),
                device=method.device,
                ranks=method.distributed_context,
                scorer=self.options.scorer,
            )
        return state.schedule

    def plan_evaluations(self, method: Method, previous: EvaluationSchedule | None) -> EvaluationSchedule:
        """Return a schedule that keeps the set sizes of `previous`, so that all metrics of a run are comparable."""
        step_count, interval_steps = method.progress.estimate_step_count(), self.options.interval_steps
        reference_count = len(get_reference_dataset(self.data))
        schedule = build_schedule(
            method.sampler(),
            self.feature_extractor,
            training_cost=step_count * method.batch_size * method.forward_pass_count,
            reference_count=reference_count,
            sample_count=(previous and previous.sample_count) or self.options.sample_count,
            evaluation_count=math.ceil(step_count / interval_steps) if interval_steps else None,
            has_teacher=method.teacher_model is not None,
        )
        if previous and previous.sample_count:
            schedule = replace(schedule, reference_count=previous.reference_count)
        if previous:
            schedule = replace(schedule, max_loss_count=previous.max_loss_count)
        if reference_count < MIN_EXAMPLE_COUNT:
            logger.info(
                f"Sample metrics are skipped: they need {MIN_EXAMPLE_COUNT} real examples, got {reference_count}."
            )
            return replace(schedule, sample_count=0)
        if not schedule.sample_count:
            logger.info(
                f"Sample metrics are skipped: they would cost over {BUDGET_FRACTION:.0%} of this run. "
                "Set eval.n to compute them."
            )
        return schedule

    @ProgressTask("Scoring")
    @translate_memory_errors("evaluating", EVALUATION_REMEDY)
    def evaluate_latest_model(self, method: Method, best: BestModelTracker, schedule: EvaluationSchedule) -> None:
        """Log the metrics of the current EMA weights, and update `best`."""
        assert self.evaluator is not None
        method.raise_if_non_finite()
        sample_count = schedule.sample_count
        example_count = self.evaluator.count_loss_examples(len(get_reference_dataset(self.data)))
        example_count = min(example_count, schedule.max_loss_count or example_count)
        losses = compute_validation_loss(method, self.data, example_count, min(LOSS_BATCH_SIZE, method.batch_size))
        if best.state and "novelty" not in best.state["scores"]:
            self.check_restored_model(method, best)
        model, result = self.select_candidate(method, sample_count)
        result = replace(result, scores=result.scores | losses)
        method.log_metrics({key: value for key, value in result.scores.items() if not key.endswith("_std")})
        best.criterion = self.evaluator.get_criterion(sample_count) if sample_count else next(iter(losses), None)
        if is_copying(result.scores):
            best.update_fallback(model, result.to_metadata())
            log_copies(result.scores, method.progress.step, best)
        else:
            tolerance = self.evaluator.get_tolerance(result, best.criterion) if best.criterion else 0.0
            best.update_best(model, result.to_metadata(), tolerance)
        assert best.state is not None
        if sample_count and not best.state["protocol"]:  # A model from an early check is evaluated only if it is kept.
            result = self.evaluate_model(method, best.get_best_model(model), sample_count)
            # Its stored memorization metrics take precedence, because they selected it.
            best.state |= {"scores": result.scores | best.state["scores"], "protocol": result.protocol}

    def select_candidate(self, method: Method, sample_count: int) -> tuple[Sampler, EvaluationResult]:
        """Return the method's best current model and its metrics. A model that copies ranks last."""
        assert self.evaluator is not None
        models = method.list_candidate_models()[: None if sample_count else 1]
        candidates = [(model, self.evaluate_model(method, model, sample_count)) for model in models]
        if len(candidates) > 1:
            spec = get_metric_spec(self.evaluator.get_criterion(sample_count))
            candidates.sort(key=lambda pair: (is_copying(pair[1].scores), spec.to_cost(pair[1].scores[spec.key])))
            self.monitor.get_check(method).results[method.progress.step] = candidates[0][1]
        return candidates[0]

    def evaluate_model(self, method: Method, model: Sampler, sample_count: int) -> EvaluationResult:
        """Return the metrics of `model`: only the memorization metrics if `sample_count` is 0."""
        assert self.evaluator is not None
        if sample_count:
            result = self.evaluator.evaluate_model(model.with_precision(self.options.precision), sample_count)
        else:
            result = self.monitor.check_model(method, model)
        self.monitor.get_check(method).results[model.metadata.step] = result
        return result

    def check_restored_model(self, method: Method, best: BestModelTracker) -> None:
        """Check a best model whose checkpoint has no memorization metrics. If it copies, discard its cost."""
        assert best.state is not None
        scores = self.monitor.check_model(method, best.get_best_model(method.sampler())).scores
        best.state["scores"] |= scores
        if is_copying(scores):
            best.max_costs = {"near_copies": scores["near_copies"]}
