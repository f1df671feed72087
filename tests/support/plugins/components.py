"""A plugin that adds a solver, a path, a coupling, a codec and a generator through public names only."""

import numpy as np
import torch

import flowzoo


@flowzoo.solvers.register("ralston")
class RalstonSolver(flowzoo.Solver):
    nfe_per_step = 2

    def take_step(self, velocity, x, t, step_size):
        first = velocity(x, t)
        second = velocity(x + 2 / 3 * step_size * first, t + 2 / 3 * step_size)
        return x + step_size * (first + 3 * second) / 4


@flowzoo.paths.register("power")
class PowerPath(flowzoo.Path):
    def __init__(self, exponent: float = 1.0):
        self.exponent = exponent

    def compute_coefficients(self, t):
        derivative = self.exponent * t ** (self.exponent - 1)
        return 1 - t**self.exponent, t**self.exponent, -derivative, derivative


@flowzoo.couplings.register("identity")
class IdentityCoupling(flowzoo.Coupling):
    """Valid for standard normal data, where it makes the target velocity zero."""

    def __call__(self, x0, x1, condition):
        return x1


@flowzoo.codec_types.register("log")
class LogCodec(flowzoo.Codec):
    """Encodes positive values as logarithms, and rejects samples above the training maximum."""

    def __init__(self, maximum):
        self.maximum, self.shape = maximum, tuple(maximum.shape)

    def get_config(self):
        return {"maximum": self.maximum}

    def encode(self, values):
        return torch.tensor(np.log(values), dtype=torch.float32)

    def decode(self, x):
        return x.exp().cpu().numpy()

    def build_sample_filter(self, where):
        return flowzoo.SampleFilter(lambda values: (values <= self.maximum.numpy()).all(1), {})


@flowzoo.datasets.register("positive")
class PositiveData(flowzoo.TensorData):
    def fit_codec(self, train_dataset):
        return LogCodec(torch.tensor(np.asarray(train_dataset.values).max(0)))


@flowzoo.generator_types.register("gaussian")
class GaussianGenerator(flowzoo.Generator):
    """A Gaussian with a learned mean and the fixed standard deviation `std`."""

    def __init__(self, net, std):
        super().__init__(net)
        self.std = std

    def get_config(self):
        return {"std": self.std}

    def forward(self, like):
        return self.net(torch.zeros_like(like), like.new_zeros(len(like)))

    def generate(self, noise, condition, null, sampling):
        return self(noise) + self.std * noise


@flowzoo.training_methods.register("fit-mean")
class MeanRegression(flowzoo.Method):
    def __init__(self, net, *, std: float = 1.0, **kwargs):
        super().__init__(GaussianGenerator(net, std), **kwargs)

    def compute_loss(self, batch, rng):
        return flowzoo.compute_squared_error(self.generator(batch.x), batch.x)
