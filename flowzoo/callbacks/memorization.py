"""The callback of a run with `eval=null`, which only checks for memorization."""

from typing import Any

from flowzoo.callbacks.evaluation import EvaluationCallback
from flowzoo.data.base import ExampleData
from flowzoo.evaluation.best_model import BestModelTracker
from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.memorization_monitor import MemorizationMonitor, log_copies
from flowzoo.evaluation.validator import ValidationOptions, ValidationState, Validator
from flowzoo.methods.base import Method
from flowzoo.modalities.evaluators import get_evaluator_class


class MemorizationValidator(Validator):
    """Keeps the latest weights, unless the last check found copies: then the last checked model without copies."""

    def __init__(self, method: Method, data: ExampleData, fallback: BestModelTracker) -> None:
        super().__init__(data, ValidationOptions())
        self.monitor, self.fallback = MemorizationMonitor(get_evaluator_class(method), data), fallback

    def validate_if_due(self, method: Method, state: ValidationState) -> bool:
        is_final = method.progress.is_finished
        if is_final or self.monitor.is_early_check_due(method):
            model, result = self.monitor.check_latest_model(method)
            has_copies = is_copying(result.scores)
            if has_copies or not is_final:  # The checkpoint already has the weights of a final model without copies.
                self.fallback.update_fallback(model, result.to_metadata())
            state.best = self.fallback if has_copies else BestModelTracker()
            if has_copies and is_final:
                log_copies(result.scores, method.progress.step, state.best)
        return False


class MemorizationCallback(EvaluationCallback):
    """Runs a `MemorizationValidator` on the training split of `data`."""

    def __init__(self, data: ExampleData) -> None:
        super().__init__(data)
        self.fallback = BestModelTracker()  # `best` is this object while the model copies, and is empty otherwise.

    @property
    def state_key(self) -> str:
        return "CopyCheckCallback"  # the key in stored checkpoints

    def prepare_validator(self, method: Method) -> Validator:
        self.validator = self.validator or MemorizationValidator(method, self.data, self.fallback)
        return self.validator

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best.state, "fallback": self.fallback.state, "limits": self.fallback.max_costs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.fallback.max_costs, self.fallback.state = state_dict["limits"], state_dict["fallback"]
        self.state.best = self.fallback if state_dict["best"] else BestModelTracker()
