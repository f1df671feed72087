"""The memorization check must accept a model that samples the true distribution."""

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo.evaluation.memorization import is_copying
from flowzoo.evaluation.memorization_check import MemorizationCheck
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.one_step import OneStepGenerator
from flowzoo.models.metadata import ModelMetadata
from flowzoo.training.distributed.context import DistributedContext


class ClosedFormGenerator(OneStepGenerator):
    """Generates `function(noise, condition)`."""

    def __init__(self, shape, function):
        super().__init__(torch.nn.Identity(), shape=shape)
        self.function = function

    def generate(self, noise, condition, null, sampling):
        return self.function(noise, condition)


def check_model(model, data):
    return MemorizationCheck.get_or_create(data).check_model(model, 128, DistributedContext()).scores


def test_nearly_deterministic_conditional_distribution_is_not_flagged():
    def sample_true_distribution(noise, condition):
        vectors = data.space.vector_codec.decode(condition["vector"][:, :-1])
        return data.space.codec.encode(vectors @ weights + 0.1 * noise.numpy())

    rng = np.random.default_rng(0)
    conditions, weights = rng.normal(size=(600, 8)), rng.normal(size=(8, 12))
    np.savez("real.npz", x=conditions @ weights + 0.1 * rng.normal(size=(600, 12)), conditions=conditions)
    data, metadata = flowzoo.TensorData("real.npz"), ModelMetadata(data={"path": "real.npz"})
    generator = ClosedFormGenerator((12,), sample_true_distribution)
    model = flowzoo.Sampler(generator, data.space, SamplingConfig(steps=1), metadata=metadata)
    assert check_model(model, data)["near_copies"] < 0.15
    assert check_model(model, flowzoo.TensorData("real.npz", holdout=0))["near_copies"] < 0.15
    assert flowzoo.evaluate(model)["near_copies"] < 0.15


def test_point_masses_are_detected_in_discrete_data_but_not_in_duplicated_data():
    def check_copying_model(values):
        data = flowzoo.TensorData(values)
        generator = ClosedFormGenerator(
            (12,), lambda noise, _: data.encoded_examples[torch.arange(len(noise)) % len(data.encoded_examples)]
        )
        return check_model(flowzoo.Sampler(generator, data.space, SamplingConfig(steps=1)), data)

    rng = np.random.default_rng(0)
    points = rng.normal(size=(600, 12))
    for indices in (np.arange(600), np.arange(660) % 600, np.arange(600) % 150):
        assert check_copying_model(points[indices]) == {"near_copies": 1, "novelty": pytest.approx(0, abs=1e-5)}
    discrete_scores = check_copying_model(points[rng.integers(6, size=600)])
    assert discrete_scores["near_copies"] == 1 and not is_copying(discrete_scores)
