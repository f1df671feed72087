"""The names, commands and examples in the manual of version 0.1.0 keep working. Their stored copies never change."""

import shlex

import pytest

import flowzoo
from tests.support.docs import validate_command
from tests.support.paths import ROOT, STORED

RELEASED_DOCS = STORED / "docs-0.1.0"


def read_released_file(name):
    return (RELEASED_DOCS / f"{name}.txt").read_text(encoding="utf-8")


def test_public_names_exist_and_are_not_subpackages():
    names = read_released_file("names").split()
    assert set(names) <= set(flowzoo.__all__)
    assert not {path.stem for path in (ROOT / "flowzoo").iterdir()} & set(flowzoo.__all__)


@pytest.mark.parametrize("command", read_released_file("commands").splitlines())
def test_command_is_valid(command):
    validate_command(shlex.split(command))


def test_python_examples_run():
    namespace = {}
    exec(read_released_file("python"), namespace)
    assert namespace["scores"]["fd"] < 0.1 and namespace["samples"].mean(0) == pytest.approx([5, -1], abs=0.6)


@pytest.mark.slow
def test_table_example_runs():
    namespace = {}
    exec(read_released_file("tables"), namespace)
    assert set(namespace["rows"].target) == {2} and namespace["rows"].dtypes.equals(namespace["frame"].dtypes)


def test_plugin_example_trains_and_distills(cli):
    options = ["train.steps=4", "eval=null", "--plugin", RELEASED_DOCS / "architecture.txt"]
    keys = ["data.name=ring", "data.radius=3", "network.name=tiny", "network.width=32", "method.name=early"]
    assert cli("train", "tensors", *keys, *options, "--out", "flow")[0] == 0
    assert cli("train", "distill", "teacher=flow", "method.objective=fgm", *options, "--out", "student")[0] == 0
    radii = (flowzoo.load("student").sample(200) ** 2).sum(1) ** 0.5
    assert 1 < radii.mean() < 5
