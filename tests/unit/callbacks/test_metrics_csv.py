"""`metrics.csv` contains what a Method subclass logs with `self.log`."""

from pathlib import Path

import pandas as pd

from tests.support.processes import run_job
from tests.support.runs import format_overrides
from tests.support.short_runs import SHORT_RUN

LOGGING_PLUGIN = """
import flowzoo

@flowzoo.training_methods.register("logging-flow")
class LoggingFlow(flowzoo.FlowMatching):
    def compute_loss(self, batch, rng):
        self.log("step_index", float(self.global_step))
        if self.global_step >= 4:
            self.log("late, metric", 7.0)
        return super().compute_loss(batch, rng)

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.log("epoch_end_step", float(self.global_step))
"""


def test_logged_values_reach_the_file_before_and_after_a_resume():
    Path("plugin.py").write_text(LOGGING_PLUGIN)
    settings = SHORT_RUN | {"method.name": "logging-flow", "trainer.log_every_n_steps": 2, "sample.steps": 1}
    for step_count in (4, 8):
        overrides = format_overrides(settings | {"train.steps": step_count})
        run_job("train", "moons", *overrides, "--plugin", "plugin.py", "--out", "run")
        metrics = pd.read_csv("run/metrics.csv", index_col="step")
        assert metrics["epoch_end_step"][step_count] == step_count
    assert metrics["step_index"].to_dict() == {2: 0.5, 4: 2.5, 6: 4.5, 8: 6.5}  # the mean of each interval
    assert metrics["late, metric"].dropna().to_dict() == {6: 7, 8: 7}
    assert len(metrics) == 4 and metrics["loss"].notna().all()
