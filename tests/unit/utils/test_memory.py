"""Failed allocations and oversized networks name the setting to change."""

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.utils import memory


def allocate_oversized_tensor(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.2 GB)."),
        RuntimeError("Invalid buffer size: 40.00 GB"),
    ],
)
def test_gpu_allocation_failures_are_recognized(error):
    with pytest.raises(FlowzooError, match="on the GPU while x"), memory.translate_memory_errors("x", "Do y."):
        raise error


def test_other_errors_propagate():
    with pytest.raises(RuntimeError, match="shapes"), memory.translate_memory_errors("x", "y"):
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_sampling_and_evaluation_errors_name_the_parameter(digits_run, cli, monkeypatch):
    monkeypatch.setattr(Sampler, "generate_encoded", allocate_oversized_tensor)
    status, _, error = cli("sample", digits_run, "--out", "a.npy")
    assert status == 1 and "--batch-size" in error
    with pytest.raises(FlowzooError, match="Reduce `n`"):
        flowzoo.evaluate(digits_run, n=64)
    monkeypatch.setattr(Sampler, "generate_encoded", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(FlowzooError, match="batch_size"):
        flowzoo.load(digits_run).sample(1)


def test_training_error_names_the_recipe_key(monkeypatch):
    monkeypatch.setattr(flowzoo.FlowMatching, "train_on", allocate_oversized_tensor)
    with pytest.raises(FlowzooError, match=r"train\.micro_batch"):
        flowzoo.train("moons", {"train.steps": 1}, eval=None)


def test_oversized_network_is_rejected_before_initialization(monkeypatch):
    monkeypatch.setattr(memory, "get_host_memory", lambda: 1e6)
    with pytest.raises(FlowzooError, match=r"too large.*network\.width"):
        flowzoo.train("moons", {"network.width": 4096})
