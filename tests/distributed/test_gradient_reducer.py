"""`GradientReducer` on two gloo ranks."""

from pathlib import Path

import pytest

from tests.support.runs import run_process

pytestmark = pytest.mark.distributed

SCRIPT = """
import copy, torch
from torch import distributed
from flowzoo.training.distributed import gradients

def compute_loss(net, rank):
    x = torch.full((3, 4), rank + 1.0)
    return (net if rank else net[1:])(x).square().sum()  # Rank 0 leaves the first layer unused.

def check_rank(rank):
    distributed.init_process_group("gloo", store=distributed.FileStore("store", 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    reference = copy.deepcopy(net)
    ((compute_loss(reference, 0) + compute_loss(reference, 1)) / 2).backward()
    gradients.BUCKET_BYTES = 80
    reducer, sent_counts = gradients.GradientReducer(list(net.parameters())), []
    net[1].weight.register_hook(lambda _: sent_counts.append(len(reducer.collectives)))
    with reducer.reduce_during_backward():
        compute_loss(net, rank).backward()
    assert sent_counts == [2] and len(reducer.collectives) == 4
    torch.testing.assert_close(*([p.grad for p in module.parameters()] for module in (net, reference)))

if __name__ == "__main__":
    torch.multiprocessing.start_processes(check_rank, nprocs=2, start_method="fork")
    print("equal")
"""


def test_buckets_are_sent_during_backward_and_give_the_mean_gradient():
    Path("script.py").write_text(SCRIPT)
    assert run_process("script.py").stdout.splitlines()[-1] == "equal"
