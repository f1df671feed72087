import os
import sys

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run in parallel, so more threads would oversubscribe the cores.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_CACHE"] = os.devnull  # No test may depend on a cached download.

import hypothesis
import pytest

import flowzoo

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["FLOWZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FLOWZOO_DATA"] = str(tmp_path_factory.mktemp("data"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process. Returns its exit status, standard output and standard error."""
    from flowzoo.cli.main import main

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["flowzoo", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    settings = {"train.steps": 200, "train.batch_size": 64, "network.width": 64, "network.depth": 2}
    settings |= {"eval.n": 128, "eval.every": 100, "sample.steps": 8, "train.save_every": 100}
    return flowzoo.train("quickstart", settings, out=tmp_path_factory.mktemp("runs") / "digits")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
