"""Helpers that start runs and read their results."""

import subprocess
import sys

import flowzoo

TINY = {"network.width": 16, "network.depth": 1, "train.batch_size": 32, "trainer.accelerator": "cpu"}


def run_process(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return process


def format_overrides(overrides):
    return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]


def load_weights(model):
    return flowzoo.load(model, device="cpu").generator.state_dict()
