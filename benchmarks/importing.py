"""The error of Euler's method on an imported pipeline against diffusers' DDIM: python -m benchmarks.importing"""

import torch
from diffusers import DDIMScheduler, UNet2DModel

import flowzoo
from flowzoo.zoo.lookup import require_model
from tests.support.pipelines import sample_noise, sample_with_diffusers, sample_with_euler

if __name__ == "__main__":
    pipeline_directory, x = require_model("cifar10-ddpm"), sample_noise(2, 3, 32, 32)
    scheduler = DDIMScheduler.from_pretrained(pipeline_directory, clip_sample=False, timestep_spacing="trailing")
    expected = sample_with_diffusers(UNet2DModel.from_pretrained(pipeline_directory), scheduler, x, 20)
    field = flowzoo.load("cifar10-ddpm", device="cpu").generator
    actual = sample_with_euler(field, x, field.net.level_times[scheduler.timesteps].tolist())
    print(f"The largest difference, on a scale of -1 to 1: {torch.dist(actual, expected, torch.inf):.1e}")
