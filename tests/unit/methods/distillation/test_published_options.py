"""The options of the published methods: the discriminator, several EMAs, a random fake field and no clamping."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback
from torch.nn.utils import parameters_to_vector

import flowzoo
from flowzoo.config.loading import load_recipe
from flowzoo.evaluation.feature_validator import FeatureValidator
from flowzoo.models.checkpoint import read_checkpoint
from flowzoo.runs.build import build_training_run
from tests.support.faults import inject_before_step, raise_memory_error
from tests.support.lightning_trainer import POINTS, build_teacher, build_trainer
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY, load_weights


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    settings = TINY | {"network.name": "conv", "train.steps": 3, "eval": None}
    images = make_smooth_images(400, (8, 8), 0)
    return flowzoo.train("images", settings, data=images, out=tmp_path_factory.mktemp("runs") / "flow")


def test_realuid_first_stage_has_random_fake_field_and_no_clamp(teacher):
    run = build_training_run(load_recipe("distill-cifar10", {"teacher": teacher, "eval": None}))
    method, z = run.method, torch.randn(2, 3, 8, 8)
    assert not method.fake.net.output.weight.any() and method.teacher.field.net.output.weight.any()
    method.generator.net.output.bias.data.fill_(5)
    assert method.generate_samples(z, {}).min() > 1 and run.recipe.trainer["precision"] == 32


@pytest.mark.slow
def test_discriminator_alone_moves_untrained_generator_to_real_data():
    train = flowzoo.Train(steps=500, lr=3e-3, betas=(0.0, 0.99), optimizer="adamw")
    options = {"objective": "discriminator", "fake_steps": 2, "fake_lr": 2e-3, "warm_start": 0}
    method = flowzoo.Distillation(build_teacher(), **options, train=train)
    build_trainer(max_epochs=-1).fit(method, flowzoo.TensorData(POINTS.numpy(), holdout=0))
    samples = method.sampler().sample(2000)
    np.testing.assert_allclose([samples.mean(0), samples.std(0)], [POINTS.mean(0), POINTS.std(0)], atol=0.2)


def test_candidate_averages_match_closed_form():
    class RecordWeights(Callback):
        def on_train_batch_end(self, *_):
            weights.append(parameters_to_vector(method.generator.parameters()).detach())

    train = flowzoo.Train(steps=3, lr=0.1)
    method = flowzoo.Distillation(build_teacher(), objective="dmd", warm_start=0, ema_decays=[0.5], train=train)
    weights = [parameters_to_vector(method.generator.parameters()).detach()]
    build_trainer(callbacks=[RecordWeights()], enable_checkpointing=False, max_epochs=-1).fit(
        method, flowzoo.StepData(8)
    )
    _, candidate = method.list_candidate_models()
    expected = torch.tensor([1 / 8, 1 / 8, 1 / 4, 1 / 2]) @ torch.stack(weights)
    torch.testing.assert_close(parameters_to_vector(candidate.generator.parameters()), expected)


@pytest.mark.slow
def test_best_average_is_kept_and_resumes_exactly_with_discriminator(teacher, monkeypatch):
    evaluate_model = FeatureValidator.evaluate_model

    def prefer_second_candidate(validator, method, model, sample_count):
        result = evaluate_model(validator, method, model, sample_count)
        return replace(result, scores=result.scores | {"kid": float(model.metadata.ema_decay != 0.7)})

    monkeypatch.setattr(FeatureValidator, "evaluate_model", prefer_second_candidate)
    settings = {"teacher": teacher, "train.steps": 6, "train.batch_size": 8, "train.save_every": 3, "method.grain": 0}
    settings |= {"method.objective": ["sid", {"name": "discriminator", "weight": 0.01}], "method.modes": 0}
    settings |= {"method.warm_start": 0, "method.ema_decays": [0.9, 0.7], "eval": {"n": 32, "every": 6}}
    with monkeypatch.context() as patch:
        inject_before_step(patch, 4, raise_memory_error)
        with pytest.raises(MemoryError):
            flowzoo.train("distill", settings, out="resumed")
    resumed, uninterrupted = (flowzoo.train("distill", settings, out=out) for out in ("resumed", "uninterrupted"))
    states = [read_checkpoint(run / "checkpoints/last.ckpt")["state_dict"] for run in (resumed, uninterrupted)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert flowzoo.load(resumed).metadata.ema_decay == 0.7
    for name, weight in load_weights(resumed).items():
        assert weight.equal(states[0][f"candidates.generators.1.{name}"])
