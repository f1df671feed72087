"""Couplings pair the noise of a batch with its examples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from flowzoo.utils.registry import Configurable, couplings


class Coupling(Configurable, ABC):
    """A joint distribution of noise and data. Register a subclass in `flowzoo.couplings`."""

    @abstractmethod
    def __call__(self, x0: Tensor, x1: Tensor, condition: Mapping[str, Tensor]) -> Tensor:
        """Return the noise of each example, with the shape of `x0`.

        Args:
            x0: Independent standard normal noise of shape (batch_size, ...).
            x1: Encoded examples of the same shape.
            condition: Their conditions. The result must remain standard normal given the condition.
        """


@couplings.register("independent")
class IndependentCoupling(Coupling):
    """Pairs each example with independent noise."""

    def __call__(self, x0: Tensor, x1: Tensor, condition: Mapping[str, Tensor]) -> Tensor:
        return x0


@couplings.register("optimal-transport")
class OptimalTransportCoupling(Coupling):
    """Permutes the noise to minimize the total squared distance among examples with equal conditions.

    The assignment is exact, so each noise vector and each example is used once.
    """

    def __call__(self, x0: Tensor, x1: Tensor, condition: Mapping[str, Tensor]) -> Tensor:
        from scipy.optimize import linear_sum_assignment

        with torch.autocast(x0.device.type, enabled=False):
            # The norms are invariant under permutation, so only the inner products matter.
            similarity = (x1.flatten(1).float() @ x0.flatten(1).float().T).cpu()
        columns = [value.reshape(len(x1), -1).cpu().double() for value in condition.values()]
        groups = torch.cat([torch.zeros(len(x1), 1), *columns], dim=1).unique(dim=0, return_inverse=True)[1]
        permutation = torch.arange(len(x1))
        for group in groups.unique():
            indices = (groups == group).nonzero()[:, 0]
            permutation[indices] = indices[linear_sum_assignment(similarity[indices][:, indices], maximize=True)[1]]
        return x0[permutation.to(x0.device)]
