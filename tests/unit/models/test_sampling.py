import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import flowzoo
from flowzoo import FlowzooError, Pixels, Sampler, Space
from flowzoo.codecs.arrays import StandardizingCodec
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.one_step import OneStepGenerator
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.sampling.noise import sample_noise
from tests.support.oracles import build_two_gaussians
from tests.support.runs import TINY, run_process


@pytest.mark.parametrize("solver", ["euler", "dopri5"])
def test_sample_depends_only_on_seed_and_index(digits_run, solver):
    model = flowzoo.load(digits_run).with_sampling_config(solver)
    expected = model.sample(150, seed=5).astype(int)
    assert np.abs(model.sample(70, seed=5, batch_size=9) - expected[:70]).max() <= 1
    assert np.abs(next(model.generate_batches(range(100, 103), seed=5)).values - expected[100:103]).max() <= 1
    assert np.abs(model.sample(70, seed=5 + 2**32) - expected[:70]).mean() > 10


def test_noise_has_unit_variance_and_no_duplicates():
    noise = torch.cat([sample_noise(range(5000), (2,), seed)[0] for seed in (0, 1)])
    assert len(noise.unique(dim=0)) == 10_000 and float(noise.std()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("solver", "guidance", "nfe"), [("euler", 1, 5), ("heun", 1, 10), ("midpoint", 2, 20)])
def test_nfe_counts_solver_stages_and_guidance(digits_run, solver, guidance, nfe):
    batch = next(flowzoo.load(digits_run).with_sampling_config(solver, 5, guidance).generate_batches(range(3)))
    assert batch.nfe == 3 * nfe


def test_independent_classifier_predicts_requested_label(digits_run):
    from sklearn.datasets import load_digits
    from sklearn.svm import SVC

    classifier, model = SVC().fit(*load_digits(return_X_y=True)), flowzoo.load(digits_run)
    for label in ("0", 7):
        samples = model.sample(50, label=label, guidance=2).reshape(50, -1) / 255 * 16
        assert (classifier.predict(samples) == int(label)).mean() > 0.9


def test_all_output_formats_contain_same_samples(digits_run, cli):
    expected = flowzoo.load(digits_run).sample(10, seed=3, label="4")
    for out in ("a.npz", "a.npy", "images", "grid.png"):
        assert cli("sample", digits_run, "-n", 10, "--seed", 3, "--label", 4, "--out", out)[0] == 0
    assert np.array_equal(np.load("a.npy"), expected) and np.array_equal(np.load("a.npz")["arr_0"], expected)
    assert np.load("a.npz")["arr_1"].tolist() == [4] * 10
    assert np.array_equal([Image.open(path) for path in sorted(Path("images").iterdir())], expected[..., 0])
    assert np.array_equal(np.array(Image.open("grid.png"))[2:34:4, 2:34:4, :1], expected[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--label", "cat"], "no label 'cat'"),
        (["--solver", "eular"], "Did you mean 'euler'"),
        (["--solver", "dopri5", "--steps", 3], "--steps is 3, but dopri5 is adaptive"),
        (["--out", "a.csv"], "Use a directory"),
        (["--out", "."], "not an empty directory"),
        (["--out", "a.png", "-n", 10**6], "grid"),
        (["--condition", "condition.npy"], "without continuous conditions"),
    ],
)
def test_invalid_option_is_reported_and_no_file_is_written(digits_run, cli, options, message):
    np.save("condition.npy", [1.0])
    status, _, error = cli("sample", digits_run, "--out", "a.npz", *options)
    assert status == 1 and message in error and [path.name for path in Path().iterdir()] == ["condition.npy"]


def test_damaged_or_newer_model_raises_specific_error(digits_run):
    config = Path(shutil.copytree(digits_run / "model", "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format": 2}))
    Path("partial.ckpt").write_bytes((digits_run / "checkpoints/last.ckpt").read_bytes()[:5000])
    torch.save({"flowzoo": Path("any object")}, "code.ckpt")
    for name, message in [
        ("model", "Upgrade"),
        ("partial.ckpt", "truncated"),
        ("code.ckpt", "plain values"),
        ("x", "exist"),
    ]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.load(name)


def test_sampling_imports_neither_lightning_nor_diffusers(digits_run):
    code = f"import flowzoo, sys; flowzoo.load({str(digits_run)!r}).sample(1); print(*sys.modules)"
    assert not {"lightning", "diffusers", "timm", "torchmetrics"} & set(run_process("-c", code).stdout.split())


def test_output_directory_may_be_dot_or_contain_dot(digits_run, cli):
    for out in (".", "guidance-1.5/"):
        assert cli("sample", digits_run, "-n", 2, "--out", out)[0] == 0
        assert sorted(path.name for path in Path(out).iterdir()) == ["00000.png", "00001.png"]


@pytest.fixture
def mixture_model():
    codec = StandardizingCodec(torch.tensor([100.0, -5.0]), torch.tensor([10.0, 3.0]))
    return Sampler(VelocityField(build_two_gaussians()), Space(codec), SamplingConfig())


def test_log_likelihood_is_in_data_units(mixture_model):
    data = mixture_model.sample(16)
    expected = build_two_gaussians().compute_log_density(mixture_model.space.codec.encode(data)).numpy() - math.log(30)
    np.testing.assert_allclose(mixture_model.log_likelihood(data), expected, atol=0.01)
    with pytest.raises(FlowzooError, match=r"shape \(2,\), got \(16, 1\)"):
        mixture_model.log_likelihood(data[:, :1])


class ZeroVelocity(torch.nn.Module):
    def forward(self, x, t):
        return 0 * x


def test_image_log_likelihood_of_identity_flow_is_gaussian_mass_of_each_level():
    model = Sampler(VelocityField(ZeroVelocity()), Space(Pixels((1, 1, 2))), SamplingConfig())
    images = np.array([0, 128, 200, 255], np.uint8).reshape(2, 1, 2, 1)
    upper, lower = (torch.special.ndtr(torch.tensor((images + offset) / 127.5 - 1)) for offset in (0.5, -0.5))
    np.testing.assert_allclose(model.log_likelihood(images), (upper - lower).log().sum((1, 2, 3)), atol=0.01)
    with pytest.raises(FlowzooError, match="uint8 images, got dtype float64"):
        model.log_likelihood(images / 255)


def test_log_likelihood_rejects_one_step_generator():
    model = Sampler(
        OneStepGenerator(ZeroVelocity()), Space(StandardizingCodec.build_identity((2,))), SamplingConfig(steps=1)
    )
    with pytest.raises(FlowzooError, match="has a likelihood, got a one-step model"):
        model.log_likelihood(np.zeros((1, 2)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "`n` must be >= 1, got 0"),
        ({"seed": -1}, "`seed` must be >= 0, got -1"),
        ({"batch_size": 0}, "`batch_size` must be >= 1, got 0"),
        ({"steps": 0}, "`steps` must be >= 1, got 0"),
        ({"guidance": math.inf}, "`guidance` must be finite, got inf"),
        ({"guidance": 2}, "`guidance` is 2"),
        ({"label": "cat"}, "`label` is 'cat'"),
        ({"where": {"a": 1}}, "`where` applies only to tables"),
        ({"best_of": 2}, "`scorer` must be combined with `prompt`"),
    ],
)
def test_sampling_error_names_python_parameter(mixture_model, arguments, message):
    with pytest.raises(FlowzooError, match=message):
        mixture_model.sample(**{"n": 1} | arguments)


def test_bfloat16_samples_differ_only_by_rounding(digits_run):
    model = flowzoo.load(digits_run)
    difference = np.abs(model.sample(32, precision="bf16").astype(int) - model.sample(32))
    assert 0 < difference.mean() < 1
    with pytest.raises(FlowzooError, match="`precision` must be 32 or bf16, got 16"):
        model.sample(1, precision=16)


def test_evaluation_precision_is_recorded_in_the_protocol():
    run = flowzoo.train("moons", TINY | {"train.steps": 2, "eval.n": 64, "eval.precision": "bf16", "sample.steps": 2})
    assert flowzoo.load(run).metadata.protocol["precision"] == "bf16"
    assert "precision" not in flowzoo.evaluate(run, n=64)["protocol"]
