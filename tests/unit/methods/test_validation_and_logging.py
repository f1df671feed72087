"""`validation_step`, `val_loss` and `self.log` in a user's Trainer."""

import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pandas import read_csv
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flowzoo
from flowzoo import FlowzooError, Train
from flowzoo.codecs.arrays import StandardizingCodec
from tests.support.lightning_trainer import (
    POINTS,
    ManualRegression,
    PointNet,
    Regression,
    build_loader,
    build_teacher,
    build_trainer,
    compute_regression_loss,
)


class LabelVelocity(nn.Module):
    """Predicts the constant velocity 0 for label 0, and 100 for the null label."""

    def __init__(self):
        super().__init__()
        self.velocities = nn.Parameter(torch.tensor([0.0, 100.0]))

    def forward(self, x, t, label):
        return self.velocities[label, None].expand_as(x)


def test_validate_returns_mean_ema_loss_over_uneven_batches():
    method = Regression(PointNet(), train=Train(lr=0.05))
    build_trainer(max_steps=8).fit(method, build_loader())
    (metrics,) = build_trainer().validate(method, build_loader(40), verbose=False)
    expected, live_loss = (compute_regression_loss(m.net, POINTS[:40]).mean() for m in (method.ema, method.generator))
    assert metrics["val_loss"] == pytest.approx(expected.item(), rel=1e-5) != live_loss.item()
    assert method.history[-1]["val_loss"] == metrics["val_loss"]


def test_flow_matching_validation_loss_matches_closed_form_without_condition_dropout():
    space = flowzoo.Space(StandardizingCodec.build_identity((2,)), labels=("only",))
    method = flowzoo.FlowMatching(LabelVelocity(), condition_dropout=0.5, space=space)
    loader = DataLoader(TensorDataset(torch.full((4000, 2), 2.0), torch.zeros(4000).long()), batch_size=2000)
    first, second = (build_trainer().validate(method, loader, verbose=False)[0]["val_loss"] for _ in range(2))
    assert first == second == pytest.approx(2**2 + 1, rel=0.03)  # E(x1 − x0)² for x0 ~ N(0, 1)


def test_mean_flow_validation_loss_is_unaffected_by_inference_mode():
    method = flowzoo.MeanFlow(PointNet(), instant=0)
    actual, expected = (
        build_trainer(inference_mode=mode).validate(method, build_loader(), verbose=False) for mode in (True, False)
    )
    assert actual == expected


def test_reflow_validation_loss_is_zero_for_straight_teacher():
    teacher = build_teacher()
    nn.init.zeros_(teacher.generator.net.layers[-1].weight)  # The remaining bias is a constant velocity.
    (metrics,) = build_trainer().validate(flowzoo.Reflow(teacher), build_loader(), verbose=False)
    assert metrics["val_loss"] == pytest.approx(0, abs=1e-10)


def test_checkpoint_and_early_stopping_monitor_validation_loss():
    method = Regression(PointNet(), train=Train(lr=0.01, warmup=0))
    checkpoint, early_stopping = ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss", patience=2)
    validation_points = -POINTS[:32]  # Fitting the training points eventually increases their loss.
    trainer = build_trainer(max_epochs=200, callbacks=[checkpoint, early_stopping])
    trainer.fit(method, build_loader(), DataLoader(validation_points, batch_size=32))
    losses = [row["val_loss"] for row in method.history if "val_loss" in row]
    assert len(losses) == np.argmin(losses) + 3 == trainer.current_epoch < 200
    best = flowzoo.load(checkpoint.best_model_path, net=PointNet(seed=1)).generator.net
    assert compute_regression_loss(best, validation_points).mean().item() == pytest.approx(min(losses), rel=1e-5)


def test_datamodule_validation_does_not_change_training_or_warn():
    def fit_method(holdout=0.25, **options):
        method, data = flowzoo.FlowMatching(PointNet()), flowzoo.TensorData(POINTS, holdout=holdout, batch_size=128)
        build_trainer(max_epochs=2, **options).fit(method, data)
        return method

    with warnings.catch_warnings(record=True) as caught:
        validated, unvalidated = fit_method(log_every_n_steps=1), fit_method(limit_val_batches=0)
        assert "val_loss" not in fit_method(holdout=0).history[-1]
    assert [str(warning.message) for warning in caught if "GPU available" not in str(warning.message)] == []
    assert [row["step"] for row in validated.history if "val_loss" in row] == [3, 6]
    torch.testing.assert_close(validated.state_dict(), unvalidated.state_dict(), atol=0, rtol=0)


def test_method_without_validation_loss_rejects_only_explicit_validation():
    method = flowzoo.Distillation(build_teacher(), teacher_steps=2)
    build_trainer(max_epochs=1).fit(method, flowzoo.TensorData(POINTS, batch_size=256))
    assert "val_loss" not in method.history[-1]
    with pytest.raises(FlowzooError, match="Distillation has no validation loss"):
        build_trainer().validate(method, build_loader())


@pytest.mark.parametrize("micro_batch", [None, 5])
def test_log_reaches_history_loggers_and_callbacks(micro_batch):
    class Logging(Regression):
        def compute_loss(self, batch, rng):
            self.log("x_mean", batch.x.mean())
            return super().compute_loss(batch, rng)

        def on_train_batch_start(self, batch, batch_index):
            self.log_dict({"batch_index": float(batch_index)})

    method, logger = Logging(PointNet(), train=Train(micro_batch=micro_batch)), CSVLogger("logs")
    trainer = build_trainer(max_epochs=1, logger=logger, log_every_n_steps=2)
    trainer.fit(method, build_loader(), build_loader(24))
    batch_means = POINTS[:64].view(4, -1).mean(1)
    assert [row["x_mean"] for row in method.history] == pytest.approx(batch_means.view(2, 2).mean(1).tolist())
    assert [row["batch_index"] for row in method.history] == [0.5, 2.5]
    assert method.history[-1]["val_x_mean"] == pytest.approx(POINTS[:24].mean().item())
    assert list(read_csv(f"{logger.log_dir}/metrics.csv").x_mean.dropna()) == pytest.approx(batch_means[1::2].tolist())
    assert trainer.callback_metrics["x_mean"].item() == pytest.approx(batch_means[-1].item())


def test_log_in_train_on_reaches_history():
    class Logging(ManualRegression):
        def train_on(self, batch, rng):
            self.log("step_index", self.global_step)
            super().train_on(batch, rng)

    method = Logging(PointNet())
    build_trainer(max_steps=4, log_every_n_steps=2).fit(method, build_loader())
    assert [row["step_index"] for row in method.history] == [0.5, 2.5]


def test_test_loop_logs_the_validation_loss_as_test_loss():
    method = Regression(PointNet())
    (metrics,) = build_trainer().test(method, build_loader(40), verbose=False)
    expected = compute_regression_loss(PointNet(), POINTS[:40]).mean().item()
    assert metrics["test_loss"] == method.history[-1]["test_loss"] == pytest.approx(expected, rel=1e-5)
