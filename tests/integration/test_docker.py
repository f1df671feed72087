"""The Dockerfile, the Compose file and the SLURM script, without Docker or SLURM."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from torch.distributed.run import parse_args as parse_torchrun
from typer.main import get_command

from flowzoo.cli.main import app
from flowzoo.config.loading import load_recipe, parse_overrides
from tests.support.paths import ROOT

DOCKER = ROOT / "docker"
needs_bash = pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="The script needs bash.")


def parse_run_directory(command):
    """Parse a `flowzoo train` command and its recipe, without training. Returns its run directory."""
    assert command[:2] == ["flowzoo", "train"]
    parameters = get_command(app).commands["train"].make_context("train", command[2:]).params
    load_recipe(parameters["recipe"], parse_overrides(parameters["overrides"] or []))
    return str(parameters["out"])


def run_sbatch_script(status, *arguments):
    """Run the SLURM script with stubs. Returns its exit status, srun's command, and scontrol's arguments."""
    for name, code in (("srun", status), ("scontrol", 0)):
        Path(name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >> {name}.log\nexit {code}\n')
        Path(name).chmod(0o755)
        Path(f"{name}.log").write_text("")
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    process = subprocess.run(["bash", DOCKER / "train.sbatch", *arguments], env=environment, timeout=60)
    srun, scontrol = (Path(f"{name}.log").read_text().splitlines() for name in ("srun", "scontrol"))
    return process.returncode, srun[srun.index("flowzoo") :], scontrol


@needs_bash
def test_only_the_configured_signal_requeues():
    name = re.search(r"^#SBATCH --signal=(\w+)@", (DOCKER / "train.sbatch").read_text(), re.M)[1]
    requeue_status = 128 + signal.Signals[f"SIG{name}"]
    for status in (requeue_status, 0, 1, 130, 137, 143):
        assert run_sbatch_script(status, "quickstart")[::2] == (
            status,
            ["requeue", "7"] if status == requeue_status else [],
        )


@needs_bash
def test_sbatch_script_always_sets_the_run_directory():
    assert parse_run_directory(run_sbatch_script(0, "quickstart", "train.steps=20")[1]) == "runs/slurm-7"
    assert parse_run_directory(run_sbatch_script(0, "images", "data.path=my cats", "--out", "my run")[1]) == "my run"


def test_compose_nodes_form_one_run(monkeypatch):
    nodes = YAML(typ="safe").load(DOCKER / "compose.yaml")["services"]
    for rank, node in enumerate(nodes.values()):
        for name, value in node["environment"].items():
            monkeypatch.setenv(name, str(value))
        program, *arguments = shlex.split(re.sub(r"\$\{\w+:-(.*?)}", r"\1", node["command"]))
        launch = parse_torchrun(arguments)
        assert program == "torchrun" and launch.module
        assert (int(launch.nnodes), launch.node_rank, launch.master_addr) == (len(nodes), rank, next(iter(nodes)))
        assert parse_run_directory([launch.training_script, *launch.training_script_args]) == "runs/two-nodes"
        assert 60 * int(node["stop_grace_period"].removesuffix("m")) > int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])


def test_dockerfile_command_runs_and_copied_files_exist(cli):
    text = (DOCKER / "Dockerfile").read_text()
    program, *arguments = YAML(typ="safe").load(re.search(r"^CMD (.*)", text, re.M)[1])
    assert program == "flowzoo" and cli(*arguments)[0] == 0
    dockerignore_lines = (ROOT / ".dockerignore").read_text().splitlines()
    for name in " ".join(re.findall(r"^COPY (.*) \S+$", text, re.M)).split():
        assert (ROOT / name).exists() and f"!{name}" in dockerignore_lines
