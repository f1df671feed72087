import pytest

import flowzoo
from flowzoo import FlowzooError
from flowzoo.utils.registry import Configurable, Registry


class Parent(Configurable):
    def __init__(self, net=None, width: int = 1, path: str = "straight"):
        self.width, self.path = width, path


class Child(Parent):
    def __init__(self, *args, depth: int = 2, **kwargs):
        super().__init__(*args, **{"path": "cosine"} | kwargs)
        self.depth = depth


class Grandchild(Child):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class ChildWithoutKwargs(Parent):
    def __init__(self, depth: int):
        super().__init__()


@pytest.fixture
def registry():
    registry = Registry("part", {}, supplied=("net",))
    for entry in (Parent, Child, Grandchild, ChildWithoutKwargs):
        registry.register(entry.__name__)(entry)
    return registry


@pytest.mark.parametrize("name", ["Child", "Grandchild"])
def test_subclass_with_kwargs_accepts_and_validates_inherited_keys(registry, name):
    assert set(registry.get_parameters(name)) == {"net", "width", "path", "depth"}
    assert vars(registry.build_entry({"name": name, "width": "8", "depth": 3})) == {
        "width": 8,
        "path": "cosine",
        "depth": 3,
    }
    for options, message in [
        ({"width": "wide"}, r"part.width: .*integer.*'wide'"),
        ({"widht": 8}, "Did you mean 'part.width'"),
        ({"net": 1}, "Unknown key 'part.net'"),
    ]:
        with pytest.raises(FlowzooError, match=message):
            registry.build_entry({"name": name, **options})


def test_subclass_without_kwargs_has_only_declared_keys(registry):
    with pytest.raises(FlowzooError, match=r"Unknown key 'part\.width'"):
        registry.build_entry({"name": "ChildWithoutKwargs", "depth": 1, "width": 8})
    with pytest.raises(FlowzooError, match=r"needs part\.depth"):
        registry.build_entry("ChildWithoutKwargs")


def test_spec_without_name_is_rejected(registry):
    with pytest.raises(FlowzooError, match=r"mapping with the key 'name', got \{'width': 8\}"):
        registry.build_entry({"width": 8})


@pytest.mark.parametrize("name", ["generator_types", "codec_types", "solvers", "paths", "couplings"])
def test_built_in_entries_resolve_and_cannot_be_replaced(name):
    registry = getattr(flowzoo, name)
    for entry_name in registry.built_in:
        assert callable(registry.get(entry_name).from_config)
        with pytest.raises(FlowzooError, match="is a built-in"):
            registry.register(entry_name)(Parent)
