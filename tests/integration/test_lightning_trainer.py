"""Methods, DataModules and the evaluation callback in a user's Trainer, with an unregistered network."""

import re
import tempfile
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import flowzoo
from tests.support.lightning_trainer import POINTS, PointNet, build_trainer
from tests.support.oracles import make_smooth_images


def test_plain_loader_trains_and_callback_keeps_best_model():
    method = flowzoo.FlowMatching(PointNet(), train=flowzoo.Train(lr=0.02))
    callback = flowzoo.EvaluationCallback(POINTS, features=nn.Identity(), n=256, every=96)
    checkpoint_callback = ModelCheckpoint(monitor="fd", every_n_train_steps=96)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(POINTS), batch_size=64, shuffle=True)
    build_trainer(max_epochs=36, callbacks=[callback, checkpoint_callback]).fit(method, loader)
    assert [row["step"] for row in method.history if "fd" in row] == [96, 192, 288] and method.history[-1]["fd"] < 0.1
    flowzoo.save(callback.best_model(), "model")
    for path in ("model", checkpoint_callback.best_model_path):
        np.testing.assert_allclose(flowzoo.load(path, net=PointNet()).sample(500).mean(0), [3, -1], atol=0.2)
    with pytest.raises(flowzoo.FlowzooError, match="net="):
        flowzoo.load("model")


def test_callback_accepts_float_images_without_warnings():
    class Pointwise(nn.Conv2d):
        def forward(self, x, t):
            return super().forward(x)

    def compute_scores(real):
        torch.manual_seed(0)
        method = flowzoo.FlowMatching(Pointwise(3, 3, 1), space=flowzoo.Space(pixels))
        callbacks = [flowzoo.EvaluationCallback(real, n=32, every=2), ModelCheckpoint(every_n_train_steps=2)]
        build_trainer(max_steps=2, callbacks=callbacks, default_root_dir=tempfile.mkdtemp(dir=".")).fit(method, loader)
        return callbacks[0].best_model().metadata.scores

    images, pixels = make_smooth_images(40, (8, 8), 0), flowzoo.Pixels((3, 8, 8))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(pixels.encode(images)), batch_size=8)
    with warnings.catch_warnings(record=True) as caught:
        assert compute_scores(loader) == compute_scores(images)
    assert not [w for w in caught if not re.search("many workers|GPU available", str(w.message))]
    with pytest.raises(flowzoo.FlowzooError, match=r"floats in \[-1, 1\]"):
        compute_scores(3 * pixels.encode(images))


def test_datamodule_fit_resumes_exactly_mid_epoch():
    def fit_method(checkpoint=None):
        method, callback = flowzoo.FlowMatching(PointNet()), flowzoo.EvaluationCallback(n=64, every=6)
        checkpoint_callback = ModelCheckpoint("saved", "{step}", every_n_train_steps=11, save_top_k=-1)
        data = flowzoo.TensorData(POINTS, holdout=0.25, batch_size=48)
        build_trainer(max_epochs=3, callbacks=[callback, checkpoint_callback]).fit(method, data, ckpt_path=checkpoint)
        return method

    with warnings.catch_warnings(record=True) as caught:
        uninterrupted = fit_method()
    assert not [warning for warning in caught if "eval mode" in str(warning.message)]
    resumed = fit_method("saved/step=11.ckpt")
    assert uninterrupted.progress.step == resumed.progress.step == 24
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)
    actual, expected = (
        [row["holdout_loss"] for row in method.history if "fd" in row] for method in (resumed, uninterrupted)
    )
    assert actual == expected


def test_best_model_is_restored_from_finished_checkpoint():
    def fit_method(checkpoint=None):
        callback = flowzoo.EvaluationCallback(POINTS, n=64, every=2)
        trainer = build_trainer(max_steps=2, callbacks=[callback], enable_checkpointing=False)
        trainer.fit(flowzoo.FlowMatching(PointNet()), flowzoo.TensorData(POINTS), ckpt_path=checkpoint)
        trainer.save_checkpoint("end.ckpt")
        return callback.best_model().sample(4)

    np.testing.assert_array_equal(fit_method(), fit_method("end.ckpt"))


def test_reference_loader_uses_only_sampler_indices():
    def compute_scores(real):
        callback = flowzoo.EvaluationCallback(real, n=32, every=1)
        trainer = build_trainer(max_steps=1, callbacks=[callback], enable_checkpointing=False)
        trainer.fit(flowzoo.FlowMatching(PointNet()), flowzoo.TensorData(POINTS))
        return callback.best_model().metadata.scores

    dataset, sampler = torch.utils.data.TensorDataset(POINTS), torch.utils.data.SubsetRandomSampler(range(40))
    assert compute_scores(torch.utils.data.DataLoader(dataset, sampler=sampler)) == compute_scores(POINTS[:40])
    dict_loader = torch.utils.data.DataLoader([{"x": x, "id": "a"} for x in POINTS], sampler=sampler)
    assert compute_scores(dict_loader) == compute_scores(POINTS[:40])
    with pytest.raises(flowzoo.FlowzooError, match="collate_fn"):
        compute_scores(torch.utils.data.DataLoader(dataset, collate_fn=list))
