import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, FlowMatchEulerDiscreteScheduler, ScoreSdeVeScheduler
from torchcfm.models.unet import UNetModel

import flowzoo
from flowzoo import FlowzooError
from flowzoo.flow.divergence import compute_log_density
from flowzoo.flow.solvers import build_arcsine_grid
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.serialization import build_network
from tests.support.pipelines import (
    assert_relatively_close,
    randomize_parameters,
    sample_noise,
    sample_with_diffusers,
    sample_with_euler,
    save_pipeline,
)

SHORT = {"train.steps": 2, "train.batch_size": 4, "method.teacher_steps": 2, "eval": None, "trainer.accelerator": "cpu"}


def load_on_cpu(name):
    return flowzoo.load(name, device="cpu")


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_euler_on_scheduler_timesteps_equals_ddim(prediction):
    pipeline = save_pipeline("original", DDPMScheduler(prediction_type=prediction))
    ddim = DDIMScheduler(prediction_type=prediction, clip_sample=False, timestep_spacing="trailing")
    x, field = sample_noise(2, 3, 8, 8), load_on_cpu("original").generator
    expected = sample_with_diffusers(pipeline.unet, ddim, x, 5)
    times = field.net.level_times[ddim.timesteps].tolist()
    assert times[0] == field.interval[0]
    assert_relatively_close(sample_with_euler(field, x, times), expected, 1e-4)


def test_sampling_equals_ddim_when_time_grids_match():
    t = torch.tensor(build_arcsine_grid(0.02, 0.8, 3)).flip(0)
    alphas_cumprod = t**2 / (t**2 + (1 - t) ** 2)
    betas = 1 - alphas_cumprod / torch.cat([torch.ones(1), alphas_cumprod[:-1]])
    pipeline = save_pipeline("original", DDIMScheduler(4, trained_betas=betas.tolist(), clip_sample=False))
    x = sample_noise(2, 3, 8, 8)
    actual = load_on_cpu("original").with_sampling_config("euler", 4).generate_encoded(x, {})[0]
    assert_relatively_close(actual, sample_with_diffusers(pipeline.unet, pipeline.scheduler, x, 4), 1e-4)


def test_decreasing_flow_time_is_reversed():
    pipeline = save_pipeline("original", FlowMatchEulerDiscreteScheduler(shift_terminal=0.25))
    x = sample_noise(2, 3, 8, 8)
    assert_relatively_close(
        load_on_cpu("original").generate_encoded(x, {})[0],
        sample_with_diffusers(pipeline.unet, pipeline.scheduler, x, 4),
        1e-4,
    )


def test_flat_layout_with_pickled_weights_loads_and_saves():
    pipeline = save_pipeline("original")
    expected = load_on_cpu("original").sample(2, steps=2)
    pipeline.unet.save_pretrained("flat", safe_serialization=False)
    pipeline.scheduler.save_pretrained("flat")
    Path("flat/model_index.json").write_text(
        Path("original/model_index.json").read_text().replace('"diffusers"', '"unknown_library"')
    )
    with pytest.raises(FlowzooError, match="would be lost"):
        flowzoo.save(load_on_cpu("flat"), "flat")
    flowzoo.save(load_on_cpu("flat"), "saved")
    shutil.rmtree("flat")
    assert np.array_equal(load_on_cpu("saved").sample(2, steps=2), expected)


def test_imported_field_accepts_new_labels_without_changing_the_loss():
    save_pipeline("original", DDPMScheduler(beta_schedule="squaredcos_cap_v2"), out_channels=6)  # a learned variance
    model, x0, x1 = load_on_cpu("original"), sample_noise(4, 3, 8, 8), torch.zeros(4, 3, 8, 8)
    options = dict(model.metadata.network)
    net = build_network(options.pop("name"), options, flowzoo.Space(model.space.codec, ("a", "b")))
    net.load_state_dict(model.generator.net.state_dict(), strict=False)
    field = VelocityField(net, **model.generator.get_config())
    t = field.map_to_interval(torch.tensor([0, 0.01, 0.5, 1]))
    loss = field.compute_loss(x0, x1, t, {"label": torch.tensor([0, 1, 2, 0])})
    torch.testing.assert_close(loss, model.generator.compute_loss(x0, x1, t, {}))
    assert field.interval[0] == 0.005 and loss.max() < 100  # Unweighted, the first would be 50,000.


def test_exact_gaussian_noise_predictor_reproduces_samples_and_density():
    class ExactNoisePredictor(torch.nn.Module):
        def forward(self, x, t):
            return ((1 - t) / (t**2 + (1 - t) ** 2))[:, None] * x

    field, x = VelocityField(ExactNoisePredictor(), prediction="noise", interval=(0.1, 0.999)), sample_noise(5, 2)
    torch.testing.assert_close(field.generate(x, {}, {}, SamplingConfig("heun", 64)), x, atol=0.01, rtol=0)
    expected = torch.distributions.Normal(0, 1).log_prob(x).sum(1)
    torch.testing.assert_close(compute_log_density(field, x, {}, "heun", 64, None), expected, atol=0.01, rtol=0)


def test_imported_pipeline_supports_evaluation_distillation_and_reflow():
    save_pipeline("original")
    images = np.random.default_rng(0).integers(256, size=(32, 8, 8, 3), dtype=np.uint8)
    assert np.isfinite(flowzoo.evaluate("original", data=images, n=32, steps=2)["fd"])
    x, teacher = sample_noise(4, 3, 8, 8), load_on_cpu("original")
    # At the teacher's first time, the generator's values would be in the hundreds.
    assert flowzoo.Distillation(teacher, modes=0).generator(x, {}).std() < 6
    student = flowzoo.train(
        "distill", SHORT | {"method.modes": 2, "method.warm_start": 0.5}, teacher="original", out="student"
    )
    reflowed = flowzoo.train("reflow", SHORT, teacher="original", out="reflowed")
    assert load_on_cpu(student).generate_encoded(x, {})[0].std() < 6
    assert load_on_cpu(reflowed).generator.interval[0] == 0.2 and load_on_cpu(reflowed).sample(1).shape == (1, 8, 8, 3)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "latent or conditional pipeline, with vqvae"),
        ("model_index.json", {"unet": ["custom_library", "Custom"]}, "its network is Custom"),
        ("scheduler/scheduler_config.json", {"_class_name": ScoreSdeVeScheduler.__name__}, "variance-preserving"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "other"}, "cannot be read"),
        ("unet/config.json", {"num_class_embeds": 10}, "conditioned on classes"),
        ("unet/config.json", {"in_channels": 6}, "maps 6 channels to 3"),
        ("unet/config.json", {"time_embedding_type": "learned"}, "time embedding"),
        ("unet/config.json", {"down_block_types": ["AttnDownBlock2D"] * 2}, "its weights lack"),
    ],
)
def test_unsupported_pipelines_are_rejected(file, change, message):
    save_pipeline("original")
    path = Path("original", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(FlowzooError, match=message):
        load_on_cpu("original")


def test_torchcfm_checkpoint_reproduces_the_velocity():
    sizes = {"num_channels": 32, "channel_mult": (1, 2, 4), "num_res_blocks": 2, "num_head_channels": 64}
    net = randomize_parameters(UNetModel(dim=(3, 32, 32), **sizes), 0.02)
    torch.save(
        {"net_model": {}, "ema_model": {f"module.{key}": value for key, value in net.state_dict().items()}},
        "otcfm_1.pt",
    )
    field, x, t = load_on_cpu("otcfm_1.pt").generator, sample_noise(2, 3, 32, 32), torch.tensor([0.1, 0.8])
    assert net(t, x).std() > 0.1 and field.coupling == "optimal-transport"
    torch.testing.assert_close(field(x, t, {}), net(t, x), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": 1}, "not a torchcfm"),
        ({"net_model": {"a.bias": torch.ones(1)}}, "CIFAR-10"),
        (Path(), "more than tensors"),
    ],
)
def test_other_pt_files_are_rejected(content, message):
    torch.save(content, "other.pt")
    with pytest.raises(FlowzooError, match=message):
        load_on_cpu("other.pt")
