"""`EvaluationCallback` in a user's Trainer."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from torch import nn

import flowzoo
from flowzoo.modalities.image.reporter import ImageReporter
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY

POINTS = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)


class LinearNet(nn.Linear):
    def forward(self, x, t):
        return super().forward(x)


class PointwiseNet(nn.Conv2d):
    def forward(self, x, t):
        return super().forward(x)


def build_trainer(callbacks, **options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(callbacks=callbacks, **defaults | options)


def fit_points(callbacks, **options):
    torch.manual_seed(0)
    method = flowzoo.FlowMatching(LinearNet(2, 2))
    trainer = build_trainer(callbacks, **options)
    trainer.fit(method, flowzoo.TensorData(POINTS, holdout=0.25, batch_size=50))
    return method, trainer


def fit_images(callback, logger):
    method, data = (
        flowzoo.FlowMatching(PointwiseNet(3, 3, 1)),
        flowzoo.ImageData(make_smooth_images(40, (6, 6), 0), holdout=0),
    )
    build_trainer([callback], max_steps=4, logger=logger, enable_checkpointing=False).fit(method, data)
    return method, data


def get_evaluations(method):
    return {row["step"]: (row["fd"], row["holdout_loss"]) for row in method.history if "fd" in row}


def test_tensorboard_receives_sample_grid_of_each_evaluation():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = TensorBoardLogger("logs")
    method, data = fit_images(flowzoo.EvaluationCallback(n=32, every=2), logger)
    accumulator = events.EventAccumulator(logger.log_dir).Reload()
    images, model = accumulator.Images("samples"), method.sampler()
    assert [image.step for image in images] == [2, 4] and len(accumulator.Scalars("fd")) == 2
    expected = ImageReporter(model, data.train_dataset).render_preview(model)
    actual_grid, expected_grid = (
        Image.open(io.BytesIO(png)).convert("RGB") for png in (images[-1].encoded_image_string, expected)
    )
    np.testing.assert_array_equal(actual_grid, expected_grid)


@pytest.mark.parametrize(("log_samples", "expected_names"), [(True, ["step-2.png", "step-4.png"]), (False, [])])
def test_log_samples_controls_previews_in_csv_logger_directory(log_samples, expected_names):
    logger = CSVLogger("logs")
    fit_images(flowzoo.EvaluationCallback(n=32, every=2, log_samples=log_samples), logger)
    assert sorted(path.name for path in Path(logger.log_dir).glob("samples/*")) == expected_names


def test_validation_loop_and_callback_do_not_affect_each_other():
    checkpoint = ModelCheckpoint("checkpoints", monitor="val_loss")
    combined, trainer = fit_points([flowzoo.EvaluationCallback(n=32, every=2), checkpoint], max_epochs=2)
    callback_only, _ = fit_points([flowzoo.EvaluationCallback(n=32, every=2)], max_epochs=2, limit_val_batches=0)
    loop_only, loop_trainer = fit_points([], max_epochs=2)
    assert list(get_evaluations(combined)) == [2, 4, 6] and get_evaluations(combined) == get_evaluations(callback_only)
    assert trainer.callback_metrics["val_loss"] == loop_trainer.callback_metrics["val_loss"]
    torch.testing.assert_close(combined.state_dict(), loop_only.state_dict(), atol=0, rtol=0)
    (metrics,) = trainer.validate(combined, trainer.datamodule, ckpt_path="best", verbose=False)
    assert metrics["val_loss"] == pytest.approx(checkpoint.best_model_score.item())


def test_gradient_accumulation_evaluates_once_per_interval_of_optimizer_steps(monkeypatch):
    def record_step(self, model, *arguments):
        steps.append(model.metadata.step)
        return evaluate_model(self, model, *arguments)

    steps, evaluate_model = [], flowzoo.ExampleEvaluator.evaluate_model
    monkeypatch.setattr(flowzoo.ExampleEvaluator, "evaluate_model", record_step)
    fit_points([flowzoo.EvaluationCallback(n=32, every=2)], max_steps=4, accumulate_grad_batches=3)
    assert steps == [2, 4]


def test_state_dict_of_stored_checkpoint_round_trips():
    path = Path(__file__).parents[2] / "stored/format-1/run/checkpoints/last.ckpt"
    expected = torch.load(path, weights_only=True)["callbacks"]["EvaluationCallback"]
    callback = flowzoo.EvaluationCallback()
    callback.load_state_dict(expected)
    assert callback.schedule.sample_count == expected["plan"]["n"]
    assert callback.schedule.evaluation_count == expected["plan"]["rounds"]
    assert callback.state_dict() == expected


def test_recipe_run_logs_each_preview_once(monkeypatch):
    pytest.importorskip("tensorboard")
    steps = []
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_image", lambda *args, **_: steps.append(args[3]))
    overrides = {"train.steps": 2, "eval.n": 32, "eval.every": 1, "sample.steps": 1, "trainer.logger": "tensorboard"}
    flowzoo.train("tensors", TINY | overrides, data=POINTS)
    assert steps == [1, 2]
