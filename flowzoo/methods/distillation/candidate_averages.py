"""Additional moving averages of the generator, among which evaluation selects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from torch import nn

from flowzoo.generators.base import StoredModule
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.training.ema import EMA, create_frozen_copy


class CandidateAverages(nn.Module):
    """One average for each of `decays`. They have no warmup, which would cap a decay near 1 for most of a run."""

    def __init__(self, generator: nn.Module, decays: Sequence[float]) -> None:
        super().__init__()
        self.decays, self.generators = list(decays), nn.ModuleList(create_frozen_copy(generator) for _ in decays)
        self.averages: list[EMA] = []

    def track_generator(self, generator: nn.Module) -> None:
        """Bind the averages to the weights of `generator`, once both are on their final device."""
        self.averages = [EMA(copy, generator, decay) for copy, decay in zip(self.generators, self.decays, strict=True)]

    def reset_weights(self) -> None:
        """Set every average to the current weights."""
        for average in self.averages:
            average.update_weights(1.0)

    def update_weights(self) -> None:
        """Add the current weights to every average."""
        for average in self.averages:
            average.update_weights(1 - average.decay)

    def iterate_models(self, model: Sampler) -> Iterator[Sampler]:
        """Yield `model` with the weights of each average."""
        for generator, decay in zip(self.generators, self.decays, strict=True):
            metadata = replace(model.metadata, ema_decay=decay)
            yield replace(model, generator=cast(StoredModule, generator.eval()), metadata=metadata)
