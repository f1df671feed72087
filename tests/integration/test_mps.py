"""Training and sampling use only operators that MPS has, and no float64 on the device. This runs on a CPU."""

import numpy as np
import pytest
import torch
import torchdiffeq  # noqa: F401 (It builds float64 constants on the CPU when it is imported.)
from scipy.special import expit, ndtri

import flowzoo
from flowzoo.flow.timesteps import transform_uniform_to_time
from tests.support.mps_operators import OperatorRecorder, has_mps_kernel
from tests.support.oracles import make_smooth_images

# These modules keep their float64 tensors on the CPU for every device.
HOST_MODULES = (
    "codecs.",
    "evaluation.memorization",
    "models.sampling.densities",
    "models.directory",
    "training.distributed",
)


def test_has_mps_kernel_matches_known_operators():
    assert has_mps_kernel("erfinv") and has_mps_kernel("add.Tensor") and not has_mps_kernel("mkldnn_linear")


def test_logit_normal_times_match_scipy():
    quantiles = torch.linspace(0.001, 0.999, 999)
    expected = expit(0.5 + 2 * ndtri(quantiles.double().numpy()))
    assert transform_uniform_to_time(quantiles, "logit-normal", 0.5, 2).numpy() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_images_recipe_and_solvers_use_only_mps_operators():
    np.savez("images.npz", make_smooth_images(16, (8, 8), 0), np.arange(16) % 2)
    settings = {"train.steps": 1, "train.batch_size": 2, "network.width": 8, "network.depth": 1, "sample.steps": 1}
    with OperatorRecorder() as recorder:
        run = flowzoo.train("images", settings | {"trainer.accelerator": "cpu"}, data="images.npz", eval=None)
        model = flowzoo.load(run, device="cpu")
        for solver in flowzoo.solvers.list_names():
            model.sample(1, solver=solver, guidance=2)
    assert {"erfinv", "convolution_backward"} <= recorder.operators
    problems = {
        (problem, module)
        for problem, module, _ in recorder.problems
        # Attention chooses its kernel by device.
        if "_for_cpu" not in problem and not (problem == "float64" and module.startswith(HOST_MODULES))
    }
    assert not problems
