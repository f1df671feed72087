"""`load_from_checkpoint` and `save_hyperparameters`."""

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError, Train
from tests.support.lightning_trainer import POINTS, PointNet, build_loader, build_teacher, build_trainer
from tests.support.paths import STORED


def fit_and_save(method, data=None):
    trainer = build_trainer(max_steps=4)
    trainer.fit(method, data or build_loader())
    trainer.save_checkpoint("method.ckpt")
    return torch.load("method.ckpt", weights_only=True)


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    np.testing.assert_array_equal(actual.sampler().sample(8), expected.sampler().sample(8))


def test_options_settings_and_space_are_restored():
    options = {"prediction": "data", "path": "cosine", "times": "logit-normal", "time_std": np.float64(2), "seed": 5}
    method = flowzoo.FlowMatching(PointNet(), train=Train(lr=0.02, ema=0.5), **options)
    fit_and_save(method, flowzoo.TensorData(POINTS))
    loaded = flowzoo.FlowMatching.load_from_checkpoint("method.ckpt", net=PointNet(seed=1))
    assert_same_model(loaded, method)
    assert (loaded.time_distribution, loaded.seed) == (("logit-normal", 0, 2), 5)
    assert loaded.settings.model_dump() == method.settings.model_dump() and loaded.hparams.prediction == "data"


def test_missing_object_argument_is_named():
    fit_and_save(flowzoo.FlowMatching(PointNet()))
    with pytest.raises(FlowzooError, match="Pass `net=`"):
        flowzoo.FlowMatching.load_from_checkpoint("method.ckpt")


def test_subclass_with_fixed_and_forwarded_options_is_restored():
    class Weighted(flowzoo.FlowMatching):
        def __init__(self, net, weight=1.0, **options):
            super().__init__(net, prediction="data", **options)
            self.weight = weight

    method = Weighted(PointNet(), weight=3.0, path="cosine", train=Train(lr=0.02))
    fit_and_save(method)
    loaded = Weighted.load_from_checkpoint("method.ckpt", net=PointNet(seed=1))
    assert_same_model(loaded, method)
    assert (loaded.weight, loaded.settings.lr) == (3.0, 0.02)


@pytest.mark.filterwarnings("ignore:Attribute 'net' is an instance")
def test_subclass_save_hyperparameters_does_not_pickle_objects():
    class Saving(flowzoo.FlowMatching):
        def __init__(self, net, scale, train=None):
            super().__init__(net, train=train)
            self.save_hyperparameters()

    checkpoint = fit_and_save(Saving(PointNet(), 2.0, Train(lr=0.02)))
    assert set(checkpoint["hyper_parameters"]) == {"scale", "train"}
    assert Saving.load_from_checkpoint("method.ckpt", net=PointNet()).hparams.scale == 2.0


def test_distillation_is_restored_with_its_teacher():
    method = flowzoo.Distillation(build_teacher(), objective={"name": "sid", "alpha": 0.9}, latent=3, warm_start=0.5)
    assert "lift" in fit_and_save(method, flowzoo.StepData(8))["state_dict"]  # the key in format 1
    loaded = flowzoo.Distillation.load_from_checkpoint("method.ckpt", teacher=build_teacher())
    assert_same_model(loaded, method)
    assert loaded.objective.alpha == 0.9 and loaded.is_matching_distribution


def test_checkpoint_without_hyperparameters_keeps_generator_options():
    method = flowzoo.FlowMatching(PointNet(), prediction="data", path="cosine")
    checkpoint = fit_and_save(method)
    del checkpoint["hyper_parameters"], checkpoint["flowzoo"]["unsaved_arguments"]
    torch.save(checkpoint, "method.ckpt")
    assert_same_model(flowzoo.FlowMatching.load_from_checkpoint("method.ckpt", net=PointNet(seed=1)), method)


def test_format_1_run_checkpoint_is_restored_with_its_registered_network():
    path = STORED / "format-1/run/checkpoints/last.ckpt"
    method = flowzoo.FlowMatching.load_from_checkpoint(path)
    flowzoo.save(method.sampler(), "model")
    np.testing.assert_array_equal(*(flowzoo.load(name, device="cpu").sample(4) for name in ("model", path)))


def test_resuming_with_another_prediction_is_rejected():
    fit_and_save(flowzoo.FlowMatching(PointNet(), prediction="data"))
    with pytest.raises(FlowzooError, match="`prediction`='data', got 'velocity'"):
        build_trainer(max_steps=5).fit(flowzoo.FlowMatching(PointNet()), build_loader(), ckpt_path="method.ckpt")


def test_checkpoint_of_another_generator_kind_is_rejected():
    trainer = build_trainer(max_steps=1)
    trainer.fit(flowzoo.MeanFlow(PointNet()), build_loader())
    trainer.save_checkpoint("method.ckpt")
    with pytest.raises(FlowzooError, match="holds a 'mean-flow' generator, but FlowMatching trains a 'flow'"):
        flowzoo.FlowMatching.load_from_checkpoint("method.ckpt", net=PointNet())


@pytest.mark.parametrize("is_shared_with_ema", [False, True])
def test_frozen_layer_is_restored_into_frozen_and_trainable_networks(is_shared_with_ema):
    def build_method(seed):
        net = PointNet(seed)
        net.layers[0].requires_grad_(not is_shared_with_ema)
        method = flowzoo.FlowMatching(net)
        net.layers[0].requires_grad_(False)
        return method

    method, resumed, trainer = build_method(0), build_method(1), build_trainer(max_steps=2)
    trainer.fit(method, build_loader())
    trainer.save_checkpoint("method.ckpt")
    build_trainer(max_steps=2).fit(resumed, build_loader(), ckpt_path="method.ckpt")
    for restored in (resumed, flowzoo.FlowMatching.load_from_checkpoint("method.ckpt", net=PointNet(2))):
        torch.testing.assert_close(restored.state_dict(), method.state_dict(), atol=0, rtol=0)
