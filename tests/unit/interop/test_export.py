from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline, FlowMatchEulerDiscreteScheduler

import flowzoo
from flowzoo import FlowzooError, Pixels, Sampler, Space
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.one_step import AverageVelocityField, OneStepGenerator
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.metadata import ModelMetadata
from flowzoo.models.serialization import build_network
from tests.support.pipelines import (
    assert_relatively_close,
    randomize_parameters,
    sample_noise,
    sample_with_diffusers,
    sample_with_euler,
    save_pipeline,
)

SMALL = {
    "unet": {"widths": [32, 32], "depth": 1},
    "conv": {"width": 8, "depth": 1, "patch": 4},
    "mlp": {"width": 8, "depth": 1},
}


def build_model(generator_class, network, shape=(3, 8, 8), labels=(), steps=1, **options):
    space = Space(Pixels(shape), labels)
    net = build_network(network, SMALL[network], space, span=generator_class is AverageVelocityField)
    generator = generator_class(net, **options, **{"shape": shape} if generator_class is OneStepGenerator else {})
    metadata = ModelMetadata(network={"name": network, **SMALL[network]})
    return Sampler(randomize_parameters(generator), space, SamplingConfig(steps=steps), metadata=metadata)


def export_and_load_pipeline(model, **options):
    return DiffusionPipeline.from_pretrained(flowzoo.export(model, "pipeline", format="diffusers", **options))


@pytest.mark.parametrize("label", [None, "b"])
def test_diffusers_export_reproduces_samples_and_reloads(label):
    model, x = build_model(VelocityField, "unet", labels=("a", "b") if label else (), steps=5), sample_noise(2, 3, 8, 8)
    expected = model.generate_encoded(x, {"label": torch.tensor([1, 1])} if label else {})[0]
    actual = export_and_load_pipeline(model, label=label)(
        2, torch.Generator().manual_seed(0), 5, output_type="np"
    ).images
    assert np.abs(actual - (expected / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy()).max() < 1e-4
    assert_relatively_close(flowzoo.load("pipeline", device="cpu").generate_encoded(x, {})[0], expected, 1e-4)
    assert not any("flowzoo" in path.read_text() for path in Path("pipeline").rglob("*.json"))


def test_diffusers_export_of_data_prediction_matches_euler_steps():
    model, x = build_model(VelocityField, "unet", prediction="data"), sample_noise(2, 3, 8, 8)
    pipeline = export_and_load_pipeline(model)
    actual = sample_with_diffusers(pipeline.unet, pipeline.scheduler, x, 4)
    times = (1 - pipeline.scheduler.sigmas[:-1]).tolist()
    for field in (model.generator, flowzoo.load("pipeline", device="cpu").generator):
        assert_relatively_close(sample_with_euler(field, x, times), actual, 5e-3)


@pytest.mark.parametrize("scheduler", [DDPMScheduler(), FlowMatchEulerDiscreteScheduler()], ids=["diffusion", "flow"])
def test_imported_pipeline_round_trips(scheduler):
    save_pipeline("original", scheduler)
    model, x = flowzoo.load("original", device="cpu"), sample_noise(2, 3, 8, 8)
    pipeline, levels = export_and_load_pipeline(model, steps=4), model.generator.net.level_times
    actual = sample_with_diffusers(pipeline.unet, pipeline.scheduler, x, 4)
    times = [0, 0.25, 0.5, 0.75] if levels is None else levels[pipeline.scheduler.timesteps].tolist()
    assert_relatively_close(sample_with_euler(model.generator, x, times), actual, 1e-4)


@pytest.mark.parametrize(
    ("generator_class", "network", "options"),
    [
        (OneStepGenerator, "conv", {"shape": (1, 21, 18), "modes": 4}),
        (AverageVelocityField, "mlp", {"labels": ("a", "b")}),
        (VelocityField, "mlp", {"labels": ("a", "b"), "prediction": "data"}),
    ],
    ids=["router", "mean-flow with labels", "guided flow"],
)
def test_onnx_export_reproduces_samples_at_any_batch_size(cli, generator_class, network, options):
    model = build_model(generator_class, network, **options)
    model = replace(model, sampling=SamplingConfig("multistep", 3, 2.0)) if generator_class is VelocityField else model
    if router := getattr(model.generator, "router", None):
        router.initialize_clusters(sample_noise(*router.centres.shape))
    flowzoo.save(model, "model")
    assert cli("export", "model", "--format", "onnx", "--out", "fast.onnx")[0] == 0
    session = onnxruntime.InferenceSession("fast.onnx")
    for n in (1, 7):
        x, condition = sample_noise(n, *model.noise_shape), {"label": torch.arange(n) % 2} if model.labels else {}
        (actual,) = session.run(None, {name: value.numpy() for name, value in {"noise": x, **condition}.items()})
        difference = np.abs(actual.astype(int) - model.space.codec.decode(model.generate_encoded(x, condition)[0]))
        assert difference.max() <= 1 and difference.mean() < 0.01
    assert str(Path(flowzoo.__file__).parent).encode() not in Path("fast.onnx").read_bytes()


def test_unsupported_exports_raise_and_write_nothing(monkeypatch):
    monkeypatch.setattr("flowzoo.utils.errors.find_spec", lambda name: None)
    labeled = build_model(VelocityField, "unet", labels=("a", "b"))
    Path("existing").write_text("content")
    for model, options, message in [
        (build_model(VelocityField, "conv"), {}, r"network\.name=unet"),
        (build_model(OneStepGenerator, "conv"), {}, "format='onnx'"),
        (build_model(VelocityField, "unet", path="cosine"), {}, "cosine path"),
        (build_model(VelocityField, "unet", shape=(1, 7, 7)), {}, "multiple of 2"),
        (labeled, {}, "`label`"),
        (replace(labeled, sampling=SamplingConfig(guidance=2)), {"label": "a"}, "`guidance=1`, got 2"),
        (labeled, {"format": "onnx", "steps": 101}, "at most 100 steps, got euler with 101"),
        (labeled.with_sampling_config("dopri5"), {"format": "onnx"}, "Set `steps`"),
        (labeled.with_sampling_config("dopri5"), {"format": "onnx", "steps": 4}, r"flowzoo\[onnx\]"),
        (build_model(OneStepGenerator, "conv"), {"format": "onnx"}, r"flowzoo\[onnx\]"),
        (labeled, {"format": "onx"}, "Did you mean 'onnx'"),
        (labeled, {"public": True}, "does not apply"),
        (labeled, {"out": "existing"}, "exists"),
    ]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.export(model, **{"format": "diffusers", "out": "out"} | options)
    assert [path.name for path in Path().iterdir()] == ["existing"] and Path("existing").read_text() == "content"
