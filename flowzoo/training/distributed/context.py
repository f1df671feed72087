"""Collective operations over the ranks of a process group."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from flowzoo.data.batches import get_shard_range
from flowzoo.utils.errors import FlowzooError

Result = TypeVar("Result")


@dataclass(frozen=True)
class DistributedContext:
    """Every rank must make the same calls. A FlowzooError on one rank is raised on all, which prevents a deadlock."""

    rank: int = 0
    world_size: int = 1

    def all_gather_results(self, function: Callable[[], Result]) -> list[Result]:
        """Call `function` on every rank, and return all results in rank order."""
        if self.world_size == 1:
            return [function()]
        try:
            local_result: Any = function()
        except FlowzooError as error:
            local_result = error
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, local_result)
        for result in results:
            if isinstance(result, FlowzooError):
                raise result
        return results

    def map_shards(self, total: int, function: Callable[[range], list[Result]]) -> list[Result]:
        """Call `function` on each rank's shard of `range(total)`, and concatenate the results in rank order."""
        rows = get_shard_range(total, self.rank, self.world_size)
        return [item for shard in self.all_gather_results(lambda: function(rows) if rows else []) for item in shard]

    def run_on_rank_zero(self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0, and return its result on every rank."""
        results: list[Any] = self.all_gather_results(lambda: function() if self.rank == 0 else None)
        return results[0]


def open_rendezvous_store(ranks: DistributedContext) -> distributed.Store:
    """Return a new connection to the process group's store, in a new namespace. Every rank must call it.

    The store is reachable wherever NCCL starts. An extra gloo group is not: gloo advertises the address that the
    hostname resolves to, which is 127.0.1.1 on many hosts.
    """
    prefix = ranks.run_on_rank_zero(lambda: f"flowzoo/{uuid.uuid4().hex}")
    return distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store().clone())


class HostReducer:
    """Reduces Python numbers over ranks without waiting for a GPU to finish its queue."""

    def __init__(self, ranks: DistributedContext) -> None:
        self.ranks, self.call_count = ranks, 0
        self.store = open_rendezvous_store(ranks) if ranks.world_size > 1 and not has_cpu_backend() else None

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum of `value` over all ranks."""
        if self.ranks.world_size == 1:
            return value
        if self.store is None:
            tensor = torch.tensor(value, dtype=torch.float64)
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
            return tensor.item()
        self.call_count += 1
        keys = [f"{self.call_count}/{rank}" for rank in range(self.ranks.world_size)]
        self.store.set(keys[self.ranks.rank], repr(float(value)))
        maximum = max(map(float, self.store.multi_get(keys)))
        # Every rank has written this call's key, so it has finished reading those of the previous call.
        self.store.delete_key(f"{self.call_count - 1}/{self.ranks.rank}")
        return maximum


def has_cpu_backend() -> bool:
    """Return whether the default process group can reduce CPU tensors."""
    return distributed.get_backend() == "gloo"
