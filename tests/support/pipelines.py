"""Tiny diffusers pipelines with random weights, and reference samplers."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from flowzoo.flow.solvers import solve_ode

TINY_UNET = {
    "sample_size": 8,
    "block_out_channels": (8, 8),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def save_pipeline(directory, scheduler=None, **config):
    torch.manual_seed(0)
    pipeline = DDPMPipeline(UNet2DModel(**TINY_UNET | config).eval(), scheduler or DDPMScheduler())
    pipeline.save_pretrained(directory)
    return pipeline


def randomize_parameters(net, std=0.05):
    torch.manual_seed(0)
    for parameter in net.requires_grad_(False).parameters():
        parameter += std * torch.randn_like(parameter)
    return net.eval()


def sample_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def sample_with_diffusers(unet, scheduler, x, steps):
    scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
    return x


def sample_with_euler(field, x, times, condition=None):
    def compute_velocity(x, t):
        return field(x, x.new_full((len(x),), t), condition or {})

    return solve_ode(compute_velocity, field.path.scale_initial_noise(x, times[0]), [*times, 1], "euler")


def assert_relatively_close(actual, expected, tolerance):
    assert (actual - expected).abs().max() < tolerance * expected.abs().max()
