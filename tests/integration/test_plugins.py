"""One plugin file adds a modality, a generator and a method, and every command works with them."""

import ast
import json
from pathlib import Path

import numpy as np
import pytest

import flowzoo
from tests.support.runs import format_overrides, run_process

PLUGIN = Path(__file__).parent.parent / "support/plugins/durations.py"
LOG_MEAN, LOG_STD = np.array([1.0, -2.0]), np.array([0.5, 0.25])
RECIPE = """
data: {path: calls.durations, skip_rows: 1}
network: {name: mlp, width: 16, depth: 1}
method: {name: maximum-likelihood}
train: {steps: 200, lr: 0.01}
eval: {n: 64, every: 200}
"""


def run_command(*arguments):
    """Run a command in a new process, in which only `--plugin` registers the plugin's classes."""
    return run_process("-m", "flowzoo", *arguments, "--plugin", PLUGIN)


def write_durations(path, seed, scale=1.0, **options):
    np.savetxt(path, scale * np.random.default_rng(seed).lognormal(LOG_MEAN, LOG_STD, (1000, 2)), **options)
    return path


def test_plugin_uses_only_public_names():
    nodes = list(ast.walk(ast.parse(PLUGIN.read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "flowzoo"}
    assert [module for module in modules if module.startswith("flowzoo")] == ["flowzoo"]
    assert names and names <= set(flowzoo.__all__)


def test_plugin_modality_reads_its_paths_with_its_data_keys():
    write_durations("calls.durations", 0, header="wait talk", comments="")
    output = run_command("data", "inspect", "calls.durations", "data.skip_rows=1").stdout
    assert "900 examples of 2" in output


@pytest.mark.slow
def test_plugin_model_trains_samples_evaluates_and_fine_tunes():
    write_durations("calls.durations", 0, header="wait talk", comments="")
    Path("durations.yaml").write_text(RECIPE)
    run_command("train", "durations.yaml", "--out", "run")
    config = json.loads(Path("run/model/config.json").read_text())
    assert (config["generator"]["kind"], config["space"]["codec"]["kind"]) == ("gaussian", "log")
    assert "fd" in config["scores"] and Path("run/report.html").is_file()

    run_command("sample", "run/model", "-n", 2000, "--out", "samples.durations")
    log_samples = np.log(np.loadtxt("samples.durations"))
    assert log_samples.shape == (2000, 2)
    np.testing.assert_allclose(log_samples.mean(0), LOG_MEAN, atol=0.1)
    np.testing.assert_allclose(log_samples.std(0), LOG_STD, rtol=0.15)

    assert json.loads(run_command("eval", "run", "-n", 1000, "--json").stdout)["fd"] < 0.3
    # In standardized units, doubling shifts the mean by mean / std and adds 1 for each dimension's covariance.
    real, doubled = write_durations("real.durations", 1), write_durations("doubled.durations", 1, scale=2)
    expected = np.sum(np.square(np.loadtxt(real).mean(0) / np.loadtxt(real).std(0)) + 1)
    metrics = json.loads(run_command("eval", doubled, "--data", real, "--json").stdout)
    assert metrics["fd"] == pytest.approx(expected, rel=2e-3)

    write_durations("new.durations", 2, header="wait talk", comments="")  # Reading it needs the inherited `skip_rows`.
    overrides = {"init": "run", "method.name": "maximum-likelihood", "data.path": "new.durations", "train.steps": 2}
    run_command("train", "finetune", *format_overrides(overrides | {"eval": None}), "--out", "tuned")
    assert json.loads(Path("tuned/model/config.json").read_text())["data"]["skip_rows"] == 1
