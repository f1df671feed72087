"""GShard's mixture of experts (arXiv 2006.16668): a gate sends each token to two of several MLPs."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowzoo.nets.layers import init_to_zero

BALANCE_WEIGHT = 0.01


class GroupedLinear(nn.Linear):
    """The weights of all experts as one matrix, which Muon orthogonalizes like that of a dense layer."""


class MixtureOfExperts(nn.Module):
    """Top-2 routing over `count` experts of `width` hidden units, with the FLOPs of the dense MLP.

    In training, an expert's capacity is `2 * tokens / count`, and a token's second expert is used at random. Neither
    applies in evaluation mode, so a sample does not depend on the rest of its batch.
    """

    def __init__(self, width: int, count: int, dropout: float) -> None:
        super().__init__()
        self.count = count
        self.auxiliary_loss: Tensor | None = None
        self.gate = nn.Linear(width, count, bias=False)
        self.expand = GroupedLinear(width, count * width, bias=False)
        self.contract = init_to_zero(GroupedLinear(count * width, width, bias=False))
        self.activation = nn.Sequential(nn.SiLU(), nn.Dropout(dropout))

    def forward(self, h: Tensor) -> Tensor:
        tokens = h.reshape(-1, h.shape[-1])
        with torch.autocast(h.device.type, enabled=False):
            gates = self.gate(tokens.float()).softmax(1)
        weights, expert_indices = gates.topk(2)
        weights = weights / weights.sum(1, keepdim=True)
        expand = self.expand.weight.unflatten(0, (self.count, -1)).mT
        contract = self.contract.weight.unflatten(1, (self.count, -1)).permute(1, 2, 0)
        if self.training and torch.is_grad_enabled():
            token_fractions = functional.one_hot(expert_indices[:, 0], self.count).float().mean(0)
            self.auxiliary_loss = BALANCE_WEIGHT * self.count * (token_fractions * gates.mean(0)).sum()
        route = self.route_with_capacity if self.training else self.route_all_tokens
        return route(tokens, weights, expert_indices, expand, contract).view(h.shape)

    def route_with_capacity(
        self, tokens: Tensor, weights: Tensor, expert_indices: Tensor, expand: Tensor, contract: Tensor
    ) -> Tensor:
        """Dispatch into a fixed-size buffer, which needs no host synchronization. First choices have priority."""
        capacity, experts = math.ceil(2 * len(tokens) / self.count), expert_indices.T.flatten()
        is_routed = torch.cat(
            [torch.ones_like(weights[:, 0], dtype=torch.bool), torch.rand_like(weights[:, 1]) < 2 * weights[:, 1]]
        )
        queue_lengths = (functional.one_hot(experts, self.count) * is_routed[:, None]).cumsum(0)
        positions, overflow_slot = queue_lengths.gather(1, experts[:, None])[:, 0] - 1, self.count * capacity
        slots = torch.where(is_routed & (positions < capacity), experts * capacity + positions, overflow_slot)
        buffer = tokens.new_zeros(overflow_slot + 1, tokens.shape[1]).index_add(0, slots, tokens.repeat(2, 1))
        outputs = self.activation(buffer[:-1].unflatten(0, (self.count, -1)) @ expand) @ contract
        gathered = functional.pad(outputs.flatten(0, 1), (0, 0, 0, 1)).index_select(0, slots).unflatten(0, (2, -1))
        return (gathered * weights.T[..., None]).sum(0)

    def route_all_tokens(
        self, tokens: Tensor, weights: Tensor, expert_indices: Tensor, expand: Tensor, contract: Tensor
    ) -> Tensor:
        order = expert_indices.flatten().argsort(stable=True)
        expert_inputs = tokens[order // 2].split(expert_indices.flatten().bincount(minlength=self.count).tolist())
        outputs = torch.cat(
            [self.activation(x @ a) @ b for x, a, b in zip(expert_inputs, expand, contract, strict=True)]
        )
        return (outputs[order.argsort()].unflatten(0, (-1, 2)) * weights[..., None]).sum(1)

    def pop_auxiliary_loss(self) -> Tensor | float:
        """Return the load-balancing loss of the last forward pass, and clear it."""
        auxiliary_loss, self.auxiliary_loss = self.auxiliary_loss, None
        return 0.0 if auxiliary_loss is None else auxiliary_loss
