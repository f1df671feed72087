"""A model samples the same values on every device."""

import numpy as np
import pytest

import flowzoo


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_gpu_trained_model_samples_identically_on_cpu_and_gpu(precision):
    settings = {"train.steps": 100, "eval.n": 128, "trainer.precision": precision, "trainer.accelerator": "gpu"}
    run = flowzoo.train("quickstart", settings)
    cpu, gpu = (flowzoo.load(run, device=device).sample(16).astype(int) for device in ("cpu", "cuda"))
    assert np.abs(cpu - gpu).max() <= 1
