"""LoRA on tiny Stable Diffusion 3 and FLUX pipelines, compared with diffusers."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import flowzoo
from flowzoo.config.loading import load_recipe
from flowzoo.models.sampling.noise import sample_noise
from flowzoo.runs.build import build_training_run
from tests.support.oracles import make_smooth_images
from tests.support.tiny_models import write_pipeline

PROMPT = "a photo of a cat"


def run_diffusers_pipeline(pipeline, noise, **options):
    is_flux = "Flux" in type(pipeline).__name__
    latents = pipeline._pack_latents(noise, *noise.shape) if is_flux else noise
    options |= {"guidance_scale": 3.5} if is_flux else {}
    tokens = 512 if is_flux else 256 if pipeline.text_encoder_3 else 77
    size = {"height": 2 * noise.shape[2], "width": 2 * noise.shape[3]}
    output = pipeline([PROMPT] * len(noise), latents=latents, max_sequence_length=tokens, **size, **options).images
    return (
        pipeline._unpack_latents(output, *size.values(), 2)
        if is_flux and options["output_type"] == "latent"
        else output
    )


@pytest.mark.parametrize("family", [pytest.param("sd3", marks=pytest.mark.slow), "sd3-without-t5", "flux"])
def test_lora_trains_and_diffusers_reproduces_its_samples(family):
    pipeline = write_pipeline("pipeline", family)
    settings = {"data.size": [16, 24], "data.captions": PROMPT, "train.steps": 20, "train.lr": 0.01, "train.lora": 4}
    settings |= {
        "train.micro_batch": 2,
        "sample.steps": 3,
        "trainer.log_every_n_steps": 5,
        "trainer.accelerator": "cpu",
    }
    settings |= {"trainer.precision": 32}
    run = flowzoo.train("lora", settings, init="pipeline", data=make_smooth_images(4, (16, 24), 0))
    losses = [float(row["loss"]) for row in csv.DictReader((run / "metrics.csv").read_text().splitlines())]
    assert losses[-1] < 0.9 * losses[0]
    stored = [*load_file(run / "model/model.safetensors"), *torch.load(run / "checkpoints/last.ckpt")["state_dict"]]
    assert stored and all("lora_" in name for name in stored)

    model = flowzoo.load(run, device="cpu")
    noise = sample_noise(range(2), model.noise_shape, 0)[0]
    before = run_diffusers_pipeline(pipeline, noise, num_inference_steps=3, output_type="np")
    pipeline.load_lora_weights(run / "model", weight_name="pytorch_lora_weights.safetensors")
    # One Euler step from σ to 0 reveals the pipeline's prediction at that time.
    final_latents = run_diffusers_pipeline(pipeline, noise, sigmas=[0.4], guidance_scale=1, output_type="latent")
    sigma = pipeline.scheduler.sigmas[0]
    velocity = model.generator(
        noise, (1 - sigma).expand(2), model.space.encode_condition(2, None, np.array([PROMPT] * 2, object))
    )
    torch.testing.assert_close(velocity, (final_latents - noise) / sigma, atol=1e-4, rtol=1e-4)
    after = run_diffusers_pipeline(pipeline, noise, num_inference_steps=3, output_type="np")
    assert np.abs(model.sample(2, prompt=PROMPT) - 255 * after).max() < 0.6 < 10 < 255 * np.abs(after - before).max()


def test_lora_resumes_exactly_and_base_pipeline_samples(cli):
    write_pipeline("pipeline", "sd3-without-t5")
    np.savez("x.npz", make_smooth_images(4, (16, 16), 0))
    arguments = [
        "train",
        "lora",
        "init=pipeline",
        "data.path=x.npz",
        "data.size=16",
        "data.captions=a dog",
        "sample.steps=1",
    ]
    arguments += ["train.decay=0", "train.warmup=0", "trainer.accelerator=cpu"]
    for out, steps in (("uninterrupted", 4), ("resumed", 2), ("resumed", 4)):
        assert cli(*arguments, f"train.steps={steps}", "--out", out)[0] == 0
    torch.testing.assert_close(
        *(load_file(f"{out}/model/model.safetensors") for out in ("resumed", "uninterrupted")), atol=0, rtol=0
    )
    assert cli("sample", "pipeline", "--prompt", PROMPT, "-n", 1, "--steps", 2, "--out", "base.png")[0] == 0
    assert "cannot be a teacher" in cli("train", "distill", "teacher=uninterrupted")[2]
    assert "only adapters" in cli("train", "finetune", "init=pipeline", "data.path=x.npz", "data.captions=a")[2]


def test_frozen_weights_use_bfloat16_only_for_a_gpu(monkeypatch):
    def get_weight_dtype(method_or_model):
        return method_or_model.generator.net.transformer.proj_out.weight.dtype

    write_pipeline("pipeline", "sd3-without-t5")
    np.savez("x.npz", make_smooth_images(4, (16, 16), 0))
    keys = {"init": "pipeline", "data.path": "x.npz", "data.size": 16, "data.captions": PROMPT}
    gpu = SimpleNamespace(is_available=lambda: True, is_bf16_supported=lambda including_emulation: True)
    mock_torch = SimpleNamespace(cuda=gpu, bfloat16=torch.bfloat16, float32=torch.float32)
    monkeypatch.setattr("flowzoo.nets.target_device.torch", mock_torch)
    assert get_weight_dtype(flowzoo.load("pipeline", device="cpu")) == torch.float32
    for accelerator, expected in (("cpu", torch.float32), ("auto", torch.bfloat16)):
        assert (
            get_weight_dtype(
                build_training_run(load_recipe("lora", keys | {"trainer.accelerator": accelerator})).method
            )
            == expected
        )
