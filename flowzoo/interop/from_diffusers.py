"""Reads an unconditional diffusers pipeline as a flow. The class names in its files are compared, never imported."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowzoo.generators.base import SamplingConfig
from flowzoo.interop.common import build_flow_state
from flowzoo.nets.imported import compute_level_times
from flowzoo.utils.errors import FlowzooError, format_list, summarize_exception
from flowzoo.utils.pretrained import PIPELINE_INDEX, read_json

WEIGHTS_STEM = "diffusion_pytorch_model"
FLOW_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
# Prefixes of the schedulers for models trained with DDPM's objective.
DIFFUSION_SCHEDULERS = (
    "DDPM",
    "DDIM",
    "PNDM",
    "DEIS",
    "DPMSolver",
    "UniPC",
    "Euler",
    "Heun",
    "LMS",
    "KDPM2",
    "RePaint",
)
SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)
PREDICTIONS = {"epsilon": "noise", "v_prediction": "v", "sample": "data", "flow_prediction": "velocity"}
LAYOUT_KEYS = ("sample_size", "in_channels", "out_channels", "num_class_embeds")
MIN_NOISE_PREDICTION_TIME = 0.005  # Cosine schedules reach t = 0.00005, where errors in the noise grow 20,000-fold.
DIFFUSION_SAMPLING, MAX_FLOW_STEPS = SamplingConfig("multistep", 20), 100


def get_component_directory(pipeline: Path, component: str) -> Path:
    """Return the directory of `component`. Early pipelines have no subdirectories."""
    return pipeline / component if (pipeline / component).is_dir() else pipeline


def read_configs(pipeline: Path, source: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the U-Net and scheduler configurations, or raise if they are unsupported. No weights are read."""

    def make_error(reason: str) -> FlowzooError:
        return FlowzooError(
            f"{source} cannot be read as a flow: {reason}. "
            "Use an unconditional pipeline on pixels, such as hf:google/ddpm-cifar10-32."
        )

    index = read_json(pipeline / PIPELINE_INDEX, source)
    components = {
        name: entry[-1]
        for name, entry in index.items()
        if isinstance(entry, list) and entry and entry[-1] and name[:1] != "_"
    }
    if extra_components := sorted(components.keys() - {"unet", "scheduler"}):
        raise make_error(f"it is a latent or conditional pipeline, with {format_list(extra_components)}")
    if components.get("unet") != "UNet2DModel":
        raise make_error(f"its network is {components.get('unet')}, not UNet2DModel")
    unet = read_json(get_component_directory(pipeline, "unet") / "config.json", source)
    scheduler = read_json(get_component_directory(pipeline, "scheduler") / "scheduler_config.json", source)
    name = str(scheduler.setdefault("_class_name", components.get("scheduler")))
    if name != FLOW_SCHEDULER and (
        not name.startswith(DIFFUSION_SCHEDULERS) or scheduler.get("timestep_type") == "continuous"
    ):
        raise make_error(f"its {name} is neither a variance-preserving nor a flow-matching scheduler")
    if scheduler.get("prediction_type", "epsilon") not in PREDICTIONS:
        raise make_error(f"it predicts '{scheduler['prediction_type']}'")
    if unet.get("num_class_embeds") or unet.get("class_embed_type"):
        raise make_error("it is conditioned on classes")
    if (embedding := unet.get("time_embedding_type", "positional")) != "positional":
        raise make_error(f"its time embedding is '{embedding}', not 'positional'")
    in_channels, out_channels = unet.get("in_channels", 3), unet.get("out_channels", 3)
    if in_channels not in (1, 3) or out_channels not in (in_channels, 2 * in_channels):
        raise make_error(
            f"it maps {in_channels} channels to {out_channels}, so it is not a denoiser of grayscale or RGB images"
        )
    if not unet.get("sample_size"):
        raise make_error("its U-Net's config.json has no sample_size")
    return unet, scheduler


def read_unet(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return all the U-Net's arguments and its weights. diffusers renames old keys, and unpickles only tensors."""
    from diffusers import UNet2DModel

    suffixes = {path.name.removeprefix(WEIGHTS_STEM) for path in directory.glob(f"{WEIGHTS_STEM}*")}
    with torch.random.fork_rng(devices=[]):
        unet, loading_info = UNet2DModel.from_pretrained(
            directory,
            variant="fp16" if suffixes and all("fp16" in suffix for suffix in suffixes) else None,
            use_safetensors=any("safetensors" in suffix for suffix in suffixes),
            local_files_only=True,
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
    if loading_info["missing_keys"]:  # diffusers initializes these randomly.
        raise ValueError(f"its weights lack {format_list(loading_info['missing_keys'], 2)}")
    config = {name: unet.config[name] for name in list(inspect.signature(UNet2DModel.__init__).parameters)[1:]}
    return json.loads(json.dumps(config)), unet.state_dict()


def read_pipeline(pipeline: Path, source: object) -> dict[str, Any]:
    """Return the model state of the pipeline directory `pipeline`. Errors name `source`."""
    _, scheduler = read_configs(pipeline, source)
    try:
        config, weights = read_unet(get_component_directory(pipeline, "unet"))
        is_flow = scheduler["_class_name"] == FLOW_SCHEDULER or scheduler.get("use_flow_sigmas")
        network, field, sampling = (
            convert_flow_scheduler(scheduler) if is_flow else convert_diffusion_scheduler(scheduler)
        )
    except (OSError, ValueError, TypeError, RuntimeError, ZeroDivisionError) as error:
        raise FlowzooError(f"The pipeline {source} cannot be read: {summarize_exception(error)}") from error
    size, channels, _, _ = (config.pop(name) for name in LAYOUT_KEYS)
    # Reversing time negates the velocity.
    sign = -1 if field["prediction"] == "velocity" and network["times"][0] else 1
    for name in ("conv_out.weight", "conv_out.bias"):
        weights[name] = sign * weights[name][:channels]  # Further channels are a learned variance.
    shape = (channels, size, size) if isinstance(size, int) else (channels, *size)
    return build_flow_state(weights, shape, {"config": config, **network}, field, sampling)


def convert_diffusion_scheduler(scheduler: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], SamplingConfig]:
    """Return the network options, field options and sampling configuration of a diffusion scheduler."""
    legacy_prediction = "epsilon" if scheduler.get("predict_epsilon", True) else "sample"
    prediction = PREDICTIONS[scheduler.get("prediction_type", legacy_prediction)]
    schedule = {key: scheduler[key] for key in SCHEDULE_KEYS if scheduler.get(key) is not None}
    times = compute_level_times(schedule)
    if prediction == "velocity" or not (times.isfinite().all() and times[-1] < times[0]):
        raise ValueError("its scheduler's configuration is not a valid noise schedule")
    start = max(times[-1].item(), MIN_NOISE_PREDICTION_TIME if prediction == "noise" else 0)
    field = {"prediction": prediction, "interval": [start, min(times[0].item(), 0.999)]}
    return {"schedule": schedule}, field, DIFFUSION_SAMPLING


def convert_flow_scheduler(scheduler: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], SamplingConfig]:
    """Return the same for a flow-matching scheduler, whose time decreases unless `invert_sigmas` is set."""
    prediction = PREDICTIONS[scheduler.get("prediction_type", "flow_prediction")]
    if prediction not in ("velocity", "data"):
        raise ValueError("its flow predicts neither the velocity nor the data")
    scale = scheduler.get("num_train_timesteps", 1000)
    times = [0, scale] if scheduler.get("invert_sigmas") else [scale, 0]
    steps = round(1 / (scheduler.get("shift_terminal") or 1 / scale))  # The step size equals the scheduler's last step.
    return (
        {"times": times},
        {"prediction": prediction},
        SamplingConfig(steps=steps) if steps <= MAX_FLOW_STEPS else SamplingConfig(),
    )
