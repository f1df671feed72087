"""Resolving, validating and building a recipe."""

import numpy as np
import pytest

import flowzoo
from flowzoo import FlowzooError
from flowzoo.config.loading import load_recipe
from flowzoo.runs.build import build_training_run
from flowzoo.runs.resolve import load_parent_models, resolve_recipe
from flowzoo.runs.validate import validate_recipe
from tests.support.runs import TINY


@pytest.mark.parametrize(("name", "parent_key"), [("distill", "teacher"), ("finetune", "init")])
def test_recipe_is_not_mutated(name, parent_key, digits_run):
    recipe = load_recipe(name, {parent_key: str(digits_run), "eval.n": 32})
    original = recipe.model_copy(deep=True)
    parents = load_parent_models(recipe)
    resolved = resolve_recipe(recipe, parents)
    resolved_copy = resolved.model_copy(deep=True)
    validate_recipe(resolved, parents)
    assert resolved == resolved_copy and resolved.data.name == "digits"
    assert build_training_run(recipe).recipe.data == resolved.data
    assert recipe == original and recipe.train.model_fields_set == original.train.model_fields_set


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("moons", {"method.name": "reflow"}, "'reflow' needs teacher=MODEL"),
        ("finetune", {"teacher": "adult-flow"}, "'flow-matching' takes no teacher"),
        ("reflow", {"teacher": "adult-flow"}, "Reflow does not work on tables"),
        ("distill-table", {"teacher": "adult-flow", "network.name": "mlp"}, "got network.name=mlp"),
        ("finetune-table", {"init": "adult-itgan"}, "of the kind 'it-gan'"),
        ("moons", {"data.values": "values.csv"}, "values.csv needs data.drop_worst"),
    ],
)
def test_inconsistent_recipe_is_rejected(name, overrides, message):
    recipe = load_recipe(name, overrides)
    parents = load_parent_models(recipe)
    with pytest.raises(FlowzooError, match=message):
        validate_recipe(resolve_recipe(recipe, parents), parents)


def test_flow_matching_subclass_inherits_path_and_prediction_from_init_model():
    @flowzoo.training_methods.register("test-flow-subclass")
    class FlowSubclass(flowzoo.FlowMatching):
        pass

    overrides = {"method.path": "cosine", "method.prediction": "data", "train.steps": 1, "eval": None}
    run = flowzoo.train("tensors", TINY | overrides, data=np.random.default_rng(0).normal(size=(20, 2)))
    recipe = load_recipe("finetune", {"init": str(run), "method.name": "test-flow-subclass"})
    options = resolve_recipe(recipe, load_parent_models(recipe)).method.options
    assert (options["path"], options["prediction"]) == ("cosine", "data")
    options = resolve_recipe(recipe, load_parent_models(recipe), inherit_options=False).method.options
    assert (options["path"], options["prediction"]) == ("straight", "velocity")
