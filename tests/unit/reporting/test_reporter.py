"""The `Reporter` base class, as a plugin's modality uses it."""

from dataclasses import replace
from pathlib import Path

import pytest

import flowzoo
from flowzoo.reporting.metric_tables import build_ranked_table
from flowzoo.reporting.reporter import ReportContext, Reporter

HISTORY = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0, "lr": 0.1}]


def test_base_reporter_reports_metrics_and_curves_without_a_preview(digits_run):
    model = flowzoo.load(digits_run)
    model = replace(model, metadata=replace(model.metadata, scores={"edit_distance": 0.25, "kid": 0.5, "kid_std": 0.1}))
    reporter = Reporter(model)
    assert reporter.write_preview(model, Path("preview.png")) is None and not Path("preview.png").exists()
    scores, curves = reporter.build_report_sections(ReportContext(model, HISTORY, "edit_distance"))
    assert scores.table == [["KID", "edit_distance"], ["0.5", "0.25"]]
    assert "with the best edit_distance" in scores.notes[0] and list(curves.figures) == ["Loss"]


def test_overriding_render_preview_adds_the_file_and_the_samples_section(digits_run):
    class StepCountReporter(Reporter):
        def render_preview(self, model):
            return str(model.sampling.steps).encode()

    model = flowzoo.load(digits_run).with_sampling_config(steps=3)
    reporter = StepCountReporter(model)
    assert reporter.write_preview(model, Path("preview.png")) == Path("preview.png").read_bytes() == b"3"
    samples = reporter.build_report_sections(ReportContext(model, teacher=model))[1]
    assert samples.figures == {"Generator": b"3", "Teacher, 100 Euler steps": b"100"}


def test_rows_with_only_an_unregistered_metric_rank_lowest_first():
    rows = [{"source": name, "error": value, "protocol": {"steps": 1}} for name, value in (("a", 2.0), ("b", 1.0))]
    assert build_ranked_table(rows)[0] == [["rank", "source", "error"], ["1", "b", "1"], ["2", "a", "2"]]


@pytest.mark.parametrize("step", [1, -1])
def test_protocol_entry_of_only_some_rows_is_a_column(step):
    protocols = {"fast": {"steps": 1, "precision": "bf16"}, "reference": {"steps": 1}}
    rows = [{"source": name, "error": len(name), "protocol": protocol} for name, protocol in protocols.items()]
    expected_rows = [["fast", "bf16", "4"], ["reference", "", "9"]][::step]
    assert build_ranked_table(rows[::step])[0] == [["source", "precision", "error"], *expected_rows]
