import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import flowzoo
from tests.support.docs import read_python_examples, validate_command
from tests.support.paths import ROOT
from tests.support.runs import run_process
from tools import api_reference, recipe_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_recipe_reference_is_up_to_date():
    assert recipe_reference.PAGE.read_text(encoding="utf-8") == recipe_reference.render_page()


def test_api_reference_is_up_to_date():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render_page()


def test_public_functions_and_classes_have_docstrings():
    values = {name: getattr(flowzoo, name) for name in flowzoo.__all__}
    assert [name for name, value in values.items() if not value.__doc__] == []


def iterate_commands():
    for page in PAGES:
        for block in re.findall(r"```bash\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
            for line in re.findall(r"(?:^|[ ])flowzoo (?=[a-z])([^&\n]*)", block.replace("\\\n", " "), re.M):
                yield shlex.split(line, comments=True)


@pytest.mark.parametrize(
    "arguments", [command for command in iterate_commands() if "--plugin" not in command], ids=" ".join
)
def test_documented_command_has_valid_options_and_keys(arguments):
    validate_command(arguments)


@pytest.mark.slow
def test_documented_plugin_commands_run():
    Path("plugin.py").write_text(read_python_examples("extending.md"), encoding="utf-8")
    outputs = [
        run_process("-m", "flowzoo", *command, *(["train.steps=4", "eval=null"] if command[0] == "train" else []))
        for command in iterate_commands()
        if "--plugin" in command
    ]
    assert "ralston" in outputs[0].stdout and np.load("ring.npy").shape[1:] == (2,)


def test_python_page_examples_run():
    namespace = {}
    exec(read_python_examples("python.md"), namespace)
    assert namespace["scores"]["fd"] < 0.1 and namespace["samples"].mean(0) == pytest.approx([5, -1], abs=0.6)


@pytest.mark.slow
def test_tables_page_examples_run():
    namespace = {}
    exec(read_python_examples("tables.md"), namespace)
    assert set(namespace["rows"].target) == {2} and namespace["rows"].dtypes.equals(namespace["frame"].dtypes)


@pytest.mark.slow
def test_extending_page_plugin_trains_and_samples():
    Path("plugin.py").write_text(read_python_examples("extending.md"), encoding="utf-8")
    np.savetxt("calls.durations", np.random.default_rng(0).lognormal(1, 0.5, (500, 2)))
    labels = np.arange(500) % 2
    np.savez("labeled.npz", np.random.default_rng(0).normal(5 * labels[:, None], 1, (500, 2)), labels)
    flow = {"data.name": "ring", "data.radius": 3, "network.name": "tiny", "method.name": "early"}
    flow |= {"method.path": {"name": "power", "exponent": 2}, "sample.solver": "ralston"}
    flow |= {"train.steps": 400, "train.lr": 0.02}
    gaussian = {"data.path": "calls.durations", "data.name": None, "method.name": "maximum-likelihood"}
    gaussian |= {"sample.solver": None, "train.steps": 200, "train.lr": 0.01}
    # A new process keeps the plugin's entries out of this one's registries.
    script = f"""
import numpy, flowzoo, plugin
flow = flowzoo.train("tensors", {flow}, eval=None)
flowzoo.train("distill", {{"method.objective": "fgm", "train.steps": 60}}, teacher=flow, eval=None, out="student")
numpy.savez("samples", *(flowzoo.load(run).sample(2000) for run in ("student", flowzoo.train("tensors", {gaussian}))))
labeled = flowzoo.train("tensors", {gaussian} | {{"data.path": "labeled.npz"}}, eval=None)
numpy.save("means", [flowzoo.load(labeled).sample(500, label=label).mean() for label in "01"])
"""
    run_process("-c", script)
    points, durations = np.load("samples.npz").values()
    assert np.linalg.norm(points, axis=1).mean() == pytest.approx(3, abs=0.3)
    assert (np.log(durations).mean(), np.log(durations).std()) == pytest.approx((1, 0.5), abs=0.1)
    assert np.load("means.npy") == pytest.approx([0, 5], abs=0.3)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]
