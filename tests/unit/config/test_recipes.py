"""Loading, merging and validating recipes."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowzoo
from flowzoo import FlowzooError, networks, training_methods
from flowzoo.config.loading import dump_recipe, list_shipped_recipes, load_recipe, parse_overrides
from flowzoo.config.yaml_files import parse_yaml
from tests.support.runs import run_process


def write_recipe(text, name="custom.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_recipe_is_valid_and_round_trips_through_yaml(name):
    recipe = load_recipe(name)
    assert recipe.description and (
        recipe.train.steps or recipe.train.minutes or "teacher" in recipe.model_fields_set or recipe.train.plateau
    )
    training_methods.validate_options(recipe.method.name, recipe.method.options, "method")
    if recipe.network:
        networks.validate_options(recipe.network.name, recipe.network.options, "network")
    assert load_recipe(write_recipe(dump_recipe(recipe))) == recipe


def test_base_path_is_relative_to_child_and_overrides_take_precedence():
    write_recipe("base: images\ntrain: {lr: 1e-4, batch_size: 8}", "directory/parent.yaml")
    child = write_recipe("base: parent.yaml\ntrain.batch_size: 4\nseed: 1", "directory/child.yaml")
    recipe = load_recipe(child, parse_overrides(["seed=2"]))
    assert (recipe.train.lr, recipe.train.batch_size, recipe.seed, recipe.network.name) == (1e-4, 4, 2, "conv")


def test_budget_override_replaces_base_budget():
    assert load_recipe("images", {"train.steps": 5}).train.minutes is None
    assert load_recipe("quickstart", {"train.minutes": 5}).train.steps is None
    assert load_recipe("images", {"train.steps": 5, "train.minutes": 1}).train.steps == 5


def test_changing_network_name_drops_base_options():
    assert load_recipe("cifar10", {"network.name": "conv"}).network.options == {}
    assert load_recipe("cifar10", {"network.depth": 1}).network.options["dropout"] == 0.1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_encodings_and_crlf_are_accepted(encoding):
    recipe = load_recipe(write_recipe("base: images\r\ndata:\r\n  path: Küche\r\n", encoding=encoding))
    assert recipe.data.path == "Küche"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "Did you mean 'train.steps'"),
        ("trian.lr=5", "Did you mean 'train.lr'"),
        ("lr=5", "Did you mean 'train.lr'"),
        ("data.pth=x", "Did you mean 'data.path'"),
        ("data.sizee=8", "Did you mean 'data.size'"),
        ("data.sizee=null", "Did you mean 'data.size'"),
        ("min_count=2", "Did you mean 'data.min_count'"),
        ("data.size=0", "data.size: Input should be greater than or equal to 1, got 0"),
        ("data.columns.age=numbr", "data.columns.age: Input should be 'number'"),
        ("sample.solver=huen", "Did you mean 'heun'"),
        ("eval.feature=x", "Did you mean 'eval.features'"),
        ("network.name=cnov", "Did you mean 'conv'"),
        ("network.name=os.system", "no network named"),
        ("train.lr=-1", "train.lr: Input should be greater than 0"),
        ("train.lr=.nan", "train.lr"),
        ("train.steps=true", "expected a number"),
        ("train=3", "is a section"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_the_key(override, message):
    with pytest.raises(FlowzooError, match=message):
        load_recipe("images", parse_overrides([override]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: custom.yaml", "cycle"),
        ("", "must contain a mapping"),
        ("seed: 1\nseed: 2", "line 2.*duplicate"),
        ("train:\n\tlr: 1", "line 2"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: " + "[" * 500 + "]" * 500, "nested"),
        ("a: &a [*a]", "more than 10,000 values"),
        ("#" * 200_000, "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_file_is_rejected(text, message):
    with pytest.raises(FlowzooError, match=message):
        load_recipe(write_recipe(text))


def test_yaml_is_version_1_2():
    assert parse_yaml("[1e-4, no, 010]", "") == [1e-4, "no", 10]


@given(st.text(min_size=1).filter(lambda text: text != "null") | st.sampled_from(["007", "a: b #c", "[x]", "1e3"]))
def test_paths_are_kept_as_typed(text):
    recipe = load_recipe("tensors", parse_overrides([f"data.path={text}"]))
    assert recipe.data.path == text


@given(st.text("abc:-[]{}&*!|>'\"%@#,? \n0.e", max_size=20))
def test_any_override_text_gives_recipe_or_error_with_key(text):
    try:
        assert load_recipe("tensors", parse_overrides([f"train.lr={text}"])).train.lr > 0
    except FlowzooError as error:
        assert "train.lr" in str(error)


def test_objective_options_are_kept_until_its_name_changes():
    def load_objective(**overrides):
        return load_recipe("distill-cifar10", {"method": overrides}).method.options["objective"]

    assert load_objective(**{"objective.beta": 1}) == {"name": "realuid", "alpha": 0.92, "beta": 1}
    assert load_objective(objective="dmd") == {"name": "dmd"}
    assert load_objective(**{"objective": "sid", "objective.alpha": 1.2}) == {"name": "sid", "alpha": 1.2}


def test_subclass_keeps_the_options_that_it_inherits():
    @training_methods.register("test-forwarding-distillation")
    class ForwardingDistillation(flowzoo.Distillation):
        def __init__(self, teacher, extra_weight: float = 0.5, **kwargs):
            super().__init__(teacher, **kwargs)

    @training_methods.register("test-unrelated-method")
    class UnrelatedMethod(flowzoo.Method):
        def __init__(self, teacher, objective="dmd"): ...

    base_options = load_recipe("distill-cifar10").method.options
    overrides = {"method.name": "test-forwarding-distillation", "method.objective.beta": 1, "method.extra_weight": 2}
    expected = base_options | {"objective": {"name": "realuid", "alpha": 0.92, "beta": 1}, "extra_weight": 2}
    assert len(base_options) > 1 and load_recipe("distill-cifar10", overrides).method.options == expected
    assert load_recipe("distill-cifar10", {"method.name": "test-unrelated-method"}).method.options == {}


def test_subclass_drops_the_options_that_it_does_not_accept():
    @training_methods.register("test-path-only-flow")
    class PathOnlyFlow(flowzoo.FlowMatching):
        def __init__(self, net, path: str = "straight"): ...

    name = write_recipe("base: moons\nmethod: {path: cosine, prediction: data}")
    assert load_recipe(name, {"method.name": "test-path-only-flow"}).method.options == {"path": "cosine"}


@pytest.mark.parametrize("entries", [networks, training_methods, flowzoo.objectives], ids=lambda entries: entries.kind)
def test_no_built_in_entry_subclasses_another(entries):
    """`select_inherited_options` relies on this to avoid importing torch."""
    classes = {entries.get(name) for name in entries.built_in}
    assert not [entry for entry in classes if classes.intersection(getattr(entry, "__mro__", ())[1:])]


def test_loading_recipes_does_not_import_torch():
    script = """
import sys
from flowzoo.config import loading
loading.load_recipe("cifar10", {"network.name": "conv", "data.size": 8, "method.name": "mean-flow"})
loading.load_recipe("table", {"data.min_count": 2})
print(sorted({"torch", "pandas", "lightning"} & set(sys.modules)))
"""
    assert run_process("-c", script).stdout.strip() == "[]"
