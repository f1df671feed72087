"""Chooses the evaluation callback of a recipe."""

from flowzoo.callbacks.evaluation import EvaluationCallback, RetrievalCallback
from flowzoo.callbacks.memorization import MemorizationCallback
from flowzoo.config.schema import EvalConfig
from flowzoo.data.base import ExampleData
from flowzoo.methods.base import Method
from flowzoo.modalities.evaluators import get_evaluator_class

CALLBACKS_BY_TASK = {"retrieval": RetrievalCallback}  # Checkpoints store a callback's state under its class name.


def build_evaluation_callback(
    method: Method, data: ExampleData | None, config: EvalConfig | None
) -> EvaluationCallback | None:
    """Return the callback for a recipe's `eval` section, with its validator prepared, or None if none is needed."""
    callback: EvaluationCallback
    if config or method.settings.has_plateau_budget:
        callback_class = CALLBACKS_BY_TASK.get(method.generator.task, EvaluationCallback)
        options = config.model_dump() if config else {"n": 0}
        callback = callback_class(data, **options, log_samples=False)  # A run logs the previews that it saves.
    elif data and get_evaluator_class(method).get_memorization_check(data):
        callback = MemorizationCallback(data)
    else:
        return None
    callback.prepare_validator(method)
    return callback
