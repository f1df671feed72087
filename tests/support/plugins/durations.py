"""A plugin that adds a modality (positive durations in `.durations` files) and a log-normal generator."""

import hashlib
from typing import Annotated

import numpy as np
import torch

import flowzoo


@flowzoo.codec_types.register("log")
class LogCodec(flowzoo.Codec):
    modality = "duration"
    sample_suffix = ".durations"

    def __init__(self, shape):
        self.shape = tuple(shape)

    def encode(self, values):
        return torch.tensor(values, dtype=torch.float32).log()

    def decode(self, x):
        return x.exp().cpu().numpy()

    def get_config(self):
        return {"shape": list(self.shape)}


class DurationConfig(flowzoo.DataConfig):
    skip_rows: Annotated[int, flowzoo.Inheritance.ALWAYS] = 0
    """The number of header lines."""


@flowzoo.datasets.register("durations")
class DurationData(flowzoo.ExampleData):
    def __init__(self, path, *, holdout=None, skip_rows: int = 0):
        super().__init__(path, holdout=holdout)
        self.skip_rows = skip_rows

    def read_examples(self, path):
        values = np.loadtxt(path, skiprows=self.skip_rows, ndmin=2)
        return flowzoo.ArrayDataset.from_arrays(values, hashlib.sha256(values.tobytes()).hexdigest())

    def fit_codec(self, train_dataset):
        return LogCodec(train_dataset.shape)


class DurationWriter(flowzoo.Writer):
    def get_formats(self):
        return super().get_formats() | {".durations": self.write_text}

    def write_text(self, path, batches, sample_count):
        with path.open("w") as file:
            for batch in batches:
                np.savetxt(file, batch.values)


@flowzoo.data_modalities.register("duration")
class DurationModality(flowzoo.Modality):
    dataset_name = "durations"

    def matches_path(self, path):
        return path.suffix == ".durations"

    def get_config_class(self):
        return DurationConfig

    def get_writer_class(self):
        return DurationWriter


@flowzoo.generator_types.register("gaussian")
class GaussianGenerator(flowzoo.Generator):
    def forward(self, x):
        """Return the mean and the standard deviation, each shaped like `x`."""
        zeros, t = torch.zeros_like(x), x.new_zeros(len(x))
        return self.net(zeros, t), self.net(zeros, t + 1).exp()

    def generate(self, noise, condition, null, sampling):
        mean, std = self(noise)
        return mean + std * noise


@flowzoo.training_methods.register("maximum-likelihood")
class MaximumLikelihood(flowzoo.Method):
    def __init__(self, net, **kwargs):
        super().__init__(GaussianGenerator(net), **kwargs)

    def compute_loss(self, batch, rng):
        return -torch.distributions.Normal(*self.generator(batch.x)).log_prob(batch.x).mean(1)
