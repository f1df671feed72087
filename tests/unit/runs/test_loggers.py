"""Each experiment tracker, through its real client, offline. A tracker that is not installed is skipped."""

import json
import os
import socket
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

import flowzoo
from flowzoo import FlowzooError
from tests.support.processes import run_job
from tests.support.runs import TINY, format_overrides
from tests.support.short_runs import SHORT_RUN

OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
}
# Even offline, Comet queries cloud metadata services, and has no setting to disable that.
COMET_PLUGIN = """
import sys

def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("This test has no network access.")

sys.addaudithook(reject_network_access)
import comet_ml.experiment

assert comet_ml.experiment.get_env_cloud_details
comet_ml.experiment.get_env_cloud_details = lambda: None
"""
EXPECTED_STEPS = [2, 4, 6]


def skip_unless_installed(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"{name} is not installed.")


@pytest.fixture(autouse=True)
def offline_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_", "COMET_"))]:
        monkeypatch.delenv(name)
    for name, value in (OFFLINE_ENVIRONMENT | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)


def train_and_resume(*arguments, run_command=run_job):
    settings = TINY | {"eval": None, "trainer.log_every_n_steps": 2, "train.save_every": 10, "sample.steps": 1}
    for steps in (4, 6):
        run_command("train", "moons", *format_overrides(settings), f"train.steps={steps}", *arguments, "--out", "run")


@pytest.mark.slow
@skip_unless_installed("mlflow")
def test_mlflow_continues_one_run(cli):
    def run_in_process(*arguments):  # MLflow takes seconds to import.
        status, _, error = cli(*arguments)
        assert status == 0, error

    train_and_resume("trainer.logger=mlflow", run_command=run_in_process)
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('run/logs/mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("flowzoo").experiment_id])
    assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss")) == EXPECTED_STEPS
    assert (run.info.status, run.data.params["network.width"]) == ("FINISHED", "16")
    images = client.list_artifacts(run.info.run_id, "samples")
    assert [image.path for image in images] == ["samples/step-4.png", "samples/step-6.png"]
    assert not Path("mlruns").exists()


@pytest.mark.slow
@skip_unless_installed("wandb")
def test_wandb_continues_one_run(monkeypatch):
    with socket.socket() as closed_port:  # in place of a cloud's metadata service
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", url)
        train_and_resume("trainer.logger=wandb")
    files = sorted(Path("run/logs/wandb").glob("offline-run-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{Path('run/logs/id').read_text()}.wandb"] * 2
    assert all(b"loss" in path.read_bytes() and b"network.width" in path.read_bytes() for path in files)
    assert len(list(Path("run/logs/wandb").glob("offline-run-*/files/media/images/samples*.png"))) == 2


@pytest.mark.slow
@skip_unless_installed("comet_ml")
def test_comet_continues_one_experiment():
    Path("offline.py").write_text(COMET_PLUGIN)
    train_and_resume("trainer.logger.comet.online=false", "--plugin", "offline.py")
    steps, image_steps, experiment_keys = [], [], set()
    for path in Path("run/logs/comet").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            experiment_keys.add(json.loads(archive.read("experiment.json"))["offline_id"])
            messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
        metrics = [message["metric"] for message in messages if message.get("metric")]
        steps += [metric["step"] for metric in metrics if metric["metricName"] == "loss"]
        uploads = [
            message["additional_params"] for message in messages if message.get("upload_type") == "visualization"
        ]
        image_steps += [upload["step"] for upload in uploads]
    assert sorted(steps) == EXPECTED_STEPS and experiment_keys == {Path("run/logs/id").read_text()}
    assert sorted(image_steps) == [4, 6]


def test_tensorboard_continues_one_curve_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = SHORT_RUN | {"trainer.logger": "tensorboard", "trainer.log_every_n_steps": 10}
    flowzoo.train("moons", settings, out="run")
    time.sleep(1)  # Event files are named by the second.
    flowzoo.train("moons", settings | {"train.steps": 50}, out="run")
    events = EventAccumulator("run/logs/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == [10, 20, 30, 40, 50]
    assert [event.step for event in events.Images("samples")] == [30, 50]


@pytest.mark.parametrize(
    ("logger", "message"),
    [("tensorbord", "Did you mean 'tensorboard'"), ({"comet": {"api_key": "x"}}, "keys in the environment")],
)
def test_invalid_logger_is_rejected_before_the_run_directory_is_created(logger, message):
    with pytest.raises(FlowzooError, match=message):
        flowzoo.train("moons", SHORT_RUN | {"trainer.logger": logger})
    assert not Path("runs").exists()
