"""Builds the weighted objectives that `method.objective` lists."""

from typing import Any, NamedTuple

from torch import Tensor

from flowzoo.config.schema import PositiveFloat
from flowzoo.methods.distillation.objectives.base import Objective, Play
from flowzoo.methods.distillation.objectives.discriminator import Discriminator
from flowzoo.methods.distillation.objectives.feature_objective import FeatureObjective
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.registry import objectives, validate_option

RECIPE_KEY = "method.objective"


class Term(NamedTuple):
    """An objective and its weight in the generator's loss."""

    objective: Any
    weight: float


def build_objective(config: Any) -> Any:
    """Build an objective from its name, or from a dict of `name` and options. An instance is returned as is."""
    if isinstance(config, Objective | FeatureObjective | Discriminator):
        return config
    options = dict(config) if isinstance(config, dict) else {"name": config}
    name = str(options.pop("name", None))
    return objectives.get(name)(**objectives.validate_options(name, options, RECIPE_KEY))


def build_terms(config: Any) -> list[Term]:
    """Build one objective, or a list of them. Only in a list is `weight` reserved: a plugin may have such an option."""
    if not isinstance(config, list | tuple):
        return [Term(build_objective(config), 1.0)]
    if not config:
        raise FlowzooError(f"`objective` must list at least one objective, got {config!r}.")
    terms = []
    for entry in config:
        options = dict(entry) if isinstance(entry, dict) else entry
        weight = options.pop("weight", 1.0) if isinstance(options, dict) else 1.0
        terms.append(Term(build_objective(options), validate_option(f"{RECIPE_KEY}.weight", weight, PositiveFloat)))
    return terms


class WeightedSum(Objective):
    """The weighted sum of several generator losses, which share one fake field."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms = terms
        custom = [objective for objective, _ in terms if type(objective).fake_loss is not Objective.fake_loss]
        if custom and len(terms) > 1:
            raise FlowzooError(
                f"{type(custom[0]).__name__} defines its own fake field, so `objective` cannot combine it with another "
                f"objective that uses one. Got {[type(objective).__name__ for objective, _ in terms]}."
            )
        self.needs_data = terms[0].objective.needs_data

    def fake_loss(self, play: Play) -> Tensor:
        loss: Tensor = self.terms[0].objective.fake_loss(play)
        return loss

    def generator_loss(self, play: Play) -> Tensor:
        losses: list[Tensor] = [weight * objective.generator_loss(play) for objective, weight in self.terms]
        return sum(losses[1:], losses[0])


def find_discriminator(terms: list[Term]) -> Term | None:
    """Return the term of the discriminator, if there is one."""
    matches = [term for term in terms if isinstance(term.objective, Discriminator)]
    if len(matches) > 1:
        raise FlowzooError(f"`objective` may list one discriminator, got {len(matches)}.")
    return matches[0] if matches else None


def combine_field_terms(terms: list[Term]) -> Objective | None:
    """Return one objective for those of `terms` that use the fake field's velocity, or None if none does."""
    terms = [term for term in terms if not isinstance(term.objective, FeatureObjective | Discriminator)]
    if len(terms) == 1 and terms[0].weight == 1:
        objective: Objective = terms[0].objective
        return objective
    return WeightedSum(terms) if terms else None
