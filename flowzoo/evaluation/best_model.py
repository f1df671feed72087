"""Tracks the best model of a training run."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.metric_specs import get_metric_spec
from flowzoo.models.checkpoint import BEST_METADATA_KEYS
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.models.serialization import get_model_state
from flowzoo.nets.lora import copy_stored_weights

NEAR_COPIES_TOLERANCE = 0.1  # about two standard errors of near_copies


@dataclass
class BestModelTracker:
    """Holds the weights and metrics of the best model so far.

    Attributes:
        criterion: The metric that ranks models. With None, the latest model is the best.
        max_costs: By metric, the highest cost that is within the tolerance of the best.
        state: The serialized model with its metrics, or None before the first update.
    """

    criterion: str | None = None
    max_costs: dict[str, float] = field(default_factory=dict)
    state: dict[str, Any] | None = None

    def update_best(self, model: Sampler, metadata: dict[str, Any], tolerance: float = 0.0) -> None:
        """Keep the latest model unless its cost exceeds the best cost plus that model's `tolerance`.

        `metadata` is the output of `EvaluationResult.to_metadata`.
        """
        if key := self.criterion:
            cost = get_metric_spec(key).to_cost(metadata["scores"][key])
            self.max_costs[key] = min(self.max_costs.get(key, math.inf), cost + tolerance)
            if cost > self.max_costs[key]:
                return
        self.state = get_model_state(model) | metadata

    def update_fallback(self, model: Sampler, metadata: dict[str, Any]) -> None:
        """Keep a model that is not ranked by `criterion`, because it copies or has only the memorization metrics.

        A model that copies does not replace one that copied significantly less.
        """
        scores = metadata["scores"]
        if is_copying(scores):
            fraction = scores["near_copies"]
            min_fraction = self.max_costs["near_copies"] = min(self.max_costs.get("near_copies", 1), fraction)
            if self.state and (not is_copying(self.state["scores"]) or fraction > min_fraction + NEAR_COPIES_TOLERANCE):
                return
        self.state = get_model_state(model) | metadata

    def get_best_model(self, latest: Sampler) -> Sampler:
        """Return the best model, or `latest` before the first update."""
        if not self.state:
            return latest
        generator = latest.generator
        if self.state["step"] != latest.metadata.step or "ema_decay" in self.state:
            generator = copy_stored_weights(generator)
            generator.load_state_dict(self.state["weights"])
        metadata = {key: self.state[key] for key in BEST_METADATA_KEYS if key in self.state}
        return replace(latest, generator=generator, metadata=latest.metadata.merge_stored_keys(metadata))
