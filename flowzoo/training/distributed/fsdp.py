"""FSDP2 as a Lightning strategy. Checkpoints are unsharded, so a run can resume with another strategy or rank count."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from flowzoo.nets.layers import is_running_statistic
from flowzoo.training.ema import EMA


def gather_full_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Gather every sharded tensor in `state` onto the CPU. All ranks must call it."""
    return dict(tree_map_only(DTensor, lambda tensor: tensor.full_tensor().cpu(), state))


def shard_tensor(full_tensor: Tensor, reference: Any) -> Tensor:
    """Return `full_tensor` with the device mesh and placements of the DTensor `reference`."""
    local_copy = full_tensor.detach().clone()
    return distribute_tensor(local_copy, reference.device_mesh, reference.placements, src_data_rank=None)


def find_shardable_blocks(net: nn.Module) -> list[nn.Module]:
    """Return the members of the network's ModuleLists, innermost first. FSDP gathers one of them at a time."""
    members = [member for module in net.modules() if type(module) is nn.ModuleList for member in module]
    return [
        block
        for block in reversed(members)
        if not isinstance(block, nn.ModuleList) and any(True for _ in block.parameters())
    ]


class ShardedEMA(EMA):
    """Averages each rank's shards. The full EMA module stays on the CPU, except during evaluation."""

    def __init__(self, ema_module: nn.Module, source_module: nn.Module, decay: float) -> None:
        super().__init__(ema_module, source_module, decay)
        self.ema_module, self.source_module, self.is_gathered = ema_module, source_module, False
        pairs = zip(ema_module.parameters(), source_module.parameters(), strict=True)
        self.full_weights = [ema_weight for ema_weight, weight in pairs if self.is_averaged(ema_weight, weight)]
        self.ema_weights = list(map(shard_tensor, self.ema_weights, self.source_weights))
        self.copied_buffers = []
        self.averaged_buffers = [
            (ema_buffer.to(buffer.device, copy=True), buffer) for ema_buffer, buffer in self.averaged_buffers
        ]

    def is_averaged(self, ema_weight: Tensor, weight: Tensor) -> bool:
        """Skip all frozen weights, which sharding has separated from the EMA's."""
        return weight.requires_grad

    def update_weights(self, weight: float | Tensor) -> None:
        """Offload the full EMA module, and update this rank's shards."""
        if self.is_gathered:
            self.ema_module.cpu()
            self.is_gathered = False
        super().update_weights(weight)

    def gather_weights(self) -> None:
        """Assemble the full EMA module on the training device. All ranks must call it."""
        if self.is_gathered:
            return
        self.ema_module.to(self.source_weights[0].device)
        for full_weight, sharded_weight in zip(self.full_weights, self.ema_weights, strict=True):
            full_weight.copy_(cast(DTensor, sharded_weight).full_tensor())
        statistics = (ema_buffer for ema_buffer, _ in self.averaged_buffers)
        buffer_pairs = zip(self.ema_module.named_buffers(), self.source_module.buffers(), strict=True)
        for (name, ema_buffer), buffer in buffer_pairs:
            ema_buffer.copy_(next(statistics) if is_running_statistic(name) else buffer)
        self.is_gathered = True


class FSDP2Strategy(DDPStrategy):
    """Shards the network's weights, gradients, optimizer state and EMA over the ranks."""

    def model_to_device(self) -> None:
        """Do nothing: `fully_shard` moves one block at a time."""

    def configure_ddp(self) -> None:
        """Shard the generator's network instead of wrapping the module in DDP."""
        net = cast(Any, self.lightning_module).generator.net
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        net.register_forward_hook(lambda _, __, output: output.clone())  # FSDP's backward hook is lost on a view.
        for block in [*find_shardable_blocks(net), net]:
            fully_shard(block, mesh=mesh)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return the unsharded state dict."""
        cast(Any, self.lightning_module).gather_ema_weights()
        return gather_full_state(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        """Return the unsharded optimizer state."""
        return gather_full_state(super().optimizer_state(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Shard the checkpoint's AdamW moments like their parameters, and load them."""
        for optimizer, optimizer_state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, state in optimizer_state["state"].items():
                state |= {name: shard_tensor(state[name], parameters[index]) for name in ("mean", "square")}
            optimizer.load_state_dict(optimizer_state)
