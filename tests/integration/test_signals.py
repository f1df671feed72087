"""Graceful shutdown of a single process on a stop signal."""

import signal
from pathlib import Path

import pytest

import flowzoo
from flowzoo.data.base import ExampleData
from tests.support.short_runs import LAST_CHECKPOINT, SHORT_RUN


def test_signal_before_the_first_step_stops_the_run_after_it(monkeypatch):
    build_loader = ExampleData.train_dataloader
    monkeypatch.setattr(
        ExampleData, "train_dataloader", lambda self: signal.raise_signal(signal.SIGTERM) or build_loader(self)
    )
    with pytest.raises(SystemExit) as exit_info:
        flowzoo.train("moons", SHORT_RUN, out="run")
    assert exit_info.value.code == 143 and flowzoo.load(LAST_CHECKPOINT).metadata.step == 1
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_signal_during_a_report_stops_the_sweep(monkeypatch):
    monkeypatch.setattr("flowzoo.callbacks.report.write_report", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as exit_info:
        flowzoo.train("moons", SHORT_RUN | {"train.steps": 2, "sweep.seed": [0, 1]}, out="sweep")
    assert exit_info.value.code == 143 and [path.name for path in Path("sweep").iterdir()] == ["seed=0"]
