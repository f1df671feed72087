"""The order of a run's outputs, on which resuming depends."""

from pathlib import Path

import pytest

import flowzoo
from tests.support.short_runs import LAST_CHECKPOINT, SHORT_RUN


def raise_output_error(*_):
    raise RuntimeError("output failed")


def test_periodic_checkpoint_precedes_the_model_directory(monkeypatch):
    monkeypatch.setattr("flowzoo.callbacks.model_directory.get_model_state", raise_output_error)
    with pytest.raises(RuntimeError, match="output failed"):
        flowzoo.train("moons", SHORT_RUN, out="run")
    assert flowzoo.load(LAST_CHECKPOINT).metadata.step == 10 and not Path("run/model").exists()


def test_final_checkpoint_follows_the_report(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="output failed"):
        patch.setattr("flowzoo.callbacks.report.write_report", raise_output_error)
        flowzoo.train("moons", SHORT_RUN, out="run")
    assert flowzoo.load(LAST_CHECKPOINT).metadata.step == 20
    flowzoo.train("moons", SHORT_RUN, out="run")
    assert "Finished: 30 steps" in Path("run/report.html").read_text()
