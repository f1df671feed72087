"""The settings and outputs of the models in `tests/stored`."""

import numpy as np

import flowzoo
from flowzoo.zoo.scorers import DualEncoderScorer
from tests.support.oracles import make_smooth_images

RUN_OVERRIDES = {"network.width": 8, "network.depth": 1, "train.decay": 0, "train.warmup": 0, "train.batch_size": 16}
RUN_OVERRIDES |= {"eval": {"n": 32, "every": 10}, "trainer.accelerator": "cpu"}


def compute_model_output(name):
    """Return the samples of the model `name`, or the cosine similarities of a contrastive model."""
    model, prompts = flowzoo.load(name, device="cpu"), ["a cat", "a dog"]
    if model.generator.task == "retrieval":
        return (
            DualEncoderScorer(model)
            .compute_agreement(make_smooth_images(2, (10, 10), 0), prompts, model.device)
            .numpy()
        )
    samples = model.sample(6, seed=1, prompt=prompts if model.space.text else None)
    return samples if isinstance(samples, np.ndarray) else samples.astype(object).map(str).to_numpy(str)
