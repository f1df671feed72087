"""Exports a flow as a standard `DDPMPipeline`, whose scheduler takes Euler steps along the same ODE."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flowzoo.codecs.pixels import Pixels
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.interop.from_diffusers import PREDICTIONS
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.nets.imported import ImportedUNet
from flowzoo.nets.unet import UNet
from flowzoo.utils.errors import FlowzooError
from flowzoo.utils.files import write_atomically

DEFAULT_TIMESTEP_COUNT = 1000  # For a scheduler that truncates the time to an integer timestep.
MAX_EMBEDDING_ERROR = 2e-3
TimeRange = tuple[float, float]  # The U-Net's time input at t = 0 and at t = 1.


def get_unsupported_reason(model: Sampler, label: str | int | None) -> str | None:
    """Return why `model` cannot be exported, with a remedy, or None if it can."""
    field, net = model.generator, model.generator.net
    if not isinstance(field, VelocityField):
        return f"it is a {field.kind} model, not a flow. Use `format='onnx'`"
    if not isinstance(net, UNet | ImportedUNet):
        return "diffusers does not implement its network. Use `format='onnx'`, or train with network.name=unet"
    if field.path_spec != "straight":
        return f"no diffusers scheduler follows its {field.path_spec} path. Train with method.path=straight"
    if any(size % net.multiple for size in model.space.shape[1:]):
        return f"diffusers does not pad images. Train at a data.size that is a multiple of {net.multiple}"
    if model.labels and label is None:
        return "an unconditional pipeline takes no labels. Set `label` to export one class"
    if model.sampling.guidance != 1:
        return f"an unconditional pipeline has no guidance. Set `guidance=1`, got {model.sampling.guidance}"
    return None


def fold_label_embedding(unet: Any, index: int) -> None:
    """Fold the embedding of class `index` into the bias of the time embedding, to which it is added."""
    unet.time_embedding.linear_2.bias += unet.class_embedding.weight[index]
    unet.class_embedding = None
    unet.register_to_config(num_class_embeds=None)


def rescale_time_embedding(unet: Any, old_range: TimeRange, new_range: TimeRange) -> None:
    """Refit the first time-embedding layer so that its output over `new_range` equals that over `old_range`.

    Schedulers pass timesteps, and `UNet2DModel` has no option that rescales its time input.
    """
    layer, t = unet.time_embedding.linear_1, torch.linspace(0, 1, 4096)
    targets, sinusoids = (unet.time_proj(first + (last - first) * t).double() for first, last in (old_range, new_range))
    inputs = nn.functional.pad(sinusoids, (0, 1), value=1)
    transform = torch.linalg.lstsq(inputs, targets, rcond=1e-5, driver="gelsd").solution
    if (inputs @ transform - targets).abs().max() > MAX_EMBEDDING_ERROR:
        raise FlowzooError(
            f"This U-Net's time embedding of width {layer.in_features} cannot be refitted to {max(new_range)} "
            "timesteps. Reduce `steps`."
        )
    weight = layer.weight.double() @ transform.T
    layer.weight.copy_(weight[:, :-1])
    layer.bias += weight[:, -1]


def build_diffusion_scheduler(field: VelocityField, net: ImportedUNet) -> Any:
    """Return a DDIM scheduler with the noise schedule of an imported diffusion model."""
    from diffusers import DDIMScheduler, DDPMScheduler

    assert net.schedule is not None and net.level_times is not None
    timestep_count = int((net.level_times >= field.interval[0]).sum())  # The field may start after its schedule does.
    return DDIMScheduler(
        num_train_timesteps=timestep_count,
        trained_betas=DDPMScheduler(**net.schedule).betas[:timestep_count].tolist(),
        prediction_type=next(name for name, prediction in PREDICTIONS.items() if prediction == field.prediction),
        clip_sample=False,
        timestep_spacing="trailing",
    )


def build_flow_scheduler(field: VelocityField, times: TimeRange, steps: int) -> tuple[Any, TimeRange]:
    """Return a scheduler, and the time range that it passes to the U-Net."""
    from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler

    imported_count = round(max(times)) if max(times) > 1 else None  # An imported U-Net keeps its timesteps.
    if field.prediction == "data":
        timestep_count = imported_count or DEFAULT_TIMESTEP_COUNT
        options = {"use_flow_sigmas": True, "prediction_type": "sample", "solver_order": 1}
        return DPMSolverMultistepScheduler(timestep_count, **options), (timestep_count, 0)
    # The scheduler's last step spans one timestep, unless shift_terminal is set.
    timestep_count = imported_count or max(steps, 2)
    shift_terminal = 1 / steps if steps not in (1, timestep_count) else None
    scheduler = FlowMatchEulerDiscreteScheduler(timestep_count, invert_sigmas=True, shift_terminal=shift_terminal)
    return scheduler, (0, timestep_count)


@torch.no_grad()
def write_pipeline(model: Sampler, output_directory: Path, label: str | int | None) -> None:
    """Write `model` as a pipeline directory. A class-conditional model is exported for one `label`."""
    model.space.require_codec(Pixels, "diffusers export")
    if reason := get_unsupported_reason(model, label):
        raise FlowzooError(f"This model cannot be a diffusers pipeline: {reason}.")
    from diffusers import DDPMPipeline

    field: Any = model.generator
    unet = copy.deepcopy(field.net.unet).cpu()
    if label is not None:
        fold_label_embedding(unet, model.space.get_label_index(label))
    if getattr(field.net, "schedule", None) is not None:
        scheduler = build_diffusion_scheduler(field, field.net)
    else:
        old_range = getattr(field.net, "times", (0, 1))
        scheduler, new_range = build_flow_scheduler(field, old_range, model.sampling.steps)
        if new_range != old_range:
            rescale_time_embedding(unet, old_range, new_range)
    with write_atomically(output_directory) as partial:
        DDPMPipeline(unet, scheduler).save_pretrained(partial)  # DDIMPipeline would replace the scheduler.
