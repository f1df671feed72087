"""Text conditioning on dark and light squares, whose mean pixel value verifies the caption."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import flowzoo
from flowzoo import FlowzooError
from flowzoo.codecs.text import TextEncoder
from flowzoo.methods.contrastive import compute_contrastive_loss
from flowzoo.zoo.scorers import load_scorer
from tests.support.processes import run_job
from tests.support.runs import format_overrides, run_process
from tests.support.sharding import GRADIENT_RECORDER_PLUGIN
from tests.support.tiny_models import write_bert, write_clip

DARK, LIGHT = "a dark square", "a light square"
FLOW = {
    "train.lr": 0.01,
    "network.width": 32,
    "network.depth": 1,
    "network.patch": 4,
    "sample.steps": 4,
    "trainer.accelerator": "cpu",
}
TOWERS = {"network.image": "test_resnet", "network.pretrained": False, "network.size": 32, "network.width": 16}


@pytest.fixture(scope="module")
def data_keys(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    shades = np.array(["dark", "light"] * 200)
    images = np.where(shades == "dark", 50, 200)[:, None, None] + random.normal(0, 15, (400, 1, 1)) + np.zeros((8, 8))
    np.savez(directory / "x.npz", images.clip(0, 255).astype(np.uint8), shades)
    captions = ["a {label} square", "the photo of a {label} image"]
    return {
        "data.path": directory / "x.npz",
        "data.captions": captions,
        "data.text_encoder": write_bert(directory / "bert"),
    }


@pytest.fixture(scope="module")
def scorer(data_keys, tmp_path_factory):
    settings = data_keys | TOWERS | {"train.steps": 40, "train.batch_size": 16, "train.lr": 2e-3}
    return flowzoo.train("contrastive", settings, out=tmp_path_factory.mktemp("runs") / "scorer")


@pytest.fixture(scope="module")
def flow(data_keys, scorer, tmp_path_factory):
    settings = data_keys | FLOW | {"train.steps": 200, "eval": {"n": 32, "every": 200, "scorer": scorer}}
    return flowzoo.train("text-to-image", settings, out=tmp_path_factory.mktemp("runs") / "flow")


def compute_light_fraction(images):
    return (images.mean((1, 2, 3)) > 125).mean()


def test_samples_match_prompts_and_agreement_metric_reflects_it(flow, scorer, data_keys, digits_run):
    model = flowzoo.load(flow)
    images = model.sample(64, prompt=[DARK, LIGHT])
    assert compute_light_fraction(images[::2]) < 0.1 and compute_light_fraction(images[1::2]) > 0.9
    assert 0.2 < compute_light_fraction(model.sample(64, guidance=1)) < 0.8
    assert np.abs(model.sample(2, prompt=[DARK, "the photo of a light image"])[0] - images[0].astype(int)).max() <= 1
    _, scores = flowzoo.evaluate(digits_run, flow, data=data_keys["data.path"], scorer=scorer, n=32)
    mismatched_agreement = load_scorer(scorer).compute_agreement(images[::2], [LIGHT] * 32, torch.device("cpu")).mean()
    assert min(scores["agreement"], model.metadata.scores["agreement"]) > mismatched_agreement + 0.2


@pytest.mark.slow
def test_two_stream_distilled_and_fine_tuned_models_match_prompts(flow, data_keys):
    two_stream = flowzoo.train(
        "text-to-image", data_keys | FLOW | {"network.fusion": "two-stream", "train.steps": 150, "eval": None}
    )
    student = flowzoo.train("distill", {"train.steps": 100, "eval": None}, teacher=flow)
    tuned = flowzoo.train(
        "finetune",
        {key: data_keys[key] for key in ("data.path", "data.captions")} | {"train.steps": 2, "eval": None},
        init=flow,
    )
    for run in (two_stream, student, tuned):
        assert (
            compute_light_fraction(flowzoo.load(run).sample(32, prompt=LIGHT))
            - compute_light_fraction(flowzoo.load(run).sample(32, prompt=DARK))
            > 0.8
        )
    with pytest.raises(FlowzooError, match="needs a prompt"):
        flowzoo.load(student).sample(1)


def test_embeddings_match_transformers_and_are_cached(data_keys, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    def build_datamodule():
        module = flowzoo.ImageData(
            data_keys["data.path"], text_encoder=str(data_keys["data.text_encoder"]), captions="a {label}"
        )
        return module, module.space.text

    (first, text), (second, cached_text) = build_datamodule(), build_datamodule()
    first.setup("fit")
    inputs = AutoTokenizer.from_pretrained(text.source)("a dark", return_tensors="pt")
    expected = AutoModel.from_pretrained(text.source)(**inputs).last_hidden_state
    monkeypatch.setattr(TextEncoder, "compute_embeddings", None)
    second.setup("fit")
    torch.testing.assert_close(
        cached_text.encode(["a dark"])[..., :-1] * cached_text.scale + cached_text.center,
        expected,
        atol=2e-3,
        rtol=1e-3,
    )


def test_truncation_is_logged_and_prompts_are_escaped(data_keys, cli):
    Path("set").mkdir()
    for name, caption in (("one", "<script>alert(1)</script>"), ("two", "a dog " * 20)):
        Image.new("L", (8, 8)).save(f"set/{name}.png")
        Path(f"set/{name}.txt").write_text(caption)
    settings = FLOW | {"data.path": "set", "data.text_encoder": data_keys["data.text_encoder"], "data.max_tokens": 20}
    status, _, stderr = cli(
        "train", "text-to-image", *format_overrides(settings), "train.steps=1", "eval=null", "--out", "run"
    )
    assert status == 0 and "(1 in total): two.png" in stderr
    assert "&lt;script&gt;" in (report := Path("run/report.html").read_text()) and "<script" not in report
    assert cli("sample", "run", "-n", 1, "--prompt", "../../a; rm", "--out", "out")[0] == 0
    assert {path.name for path in Path("out").iterdir()} == {"00000.png", "metadata.jsonl"}
    assert json.loads(Path("out/metadata.jsonl").read_text()) == {"file_name": "00000.png", "text": "../../a; rm"}


def test_contrastive_loss_matches_reference_formula():
    images, texts = torch.nn.functional.normalize(
        torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0)), dim=2
    )
    groups, total = [0, 1, 0, 2], 0
    for queries, candidates in ((images, texts), (texts, images)):
        for i in range(4):
            logits = [5 * (queries[i] @ candidates[j] - 0.3 * (groups[i] == groups[j])) for j in range(4)]
            positive_logits = [logits[j] for j in range(4) if groups[i] == groups[j]]
            total += (
                sum(torch.stack(logits).logsumexp(0) - logit for logit in positive_logits) / len(positive_logits) / 8
            )
    positives = (torch.tensor(groups)[:, None] == torch.tensor(groups)).float()
    torch.testing.assert_close(compute_contrastive_loss(images, texts, torch.tensor(5.0), positives, 0.3), total)


@pytest.mark.slow
@pytest.mark.distributed
def test_contrastive_gradient_matches_autograd_on_one_and_two_ranks(data_keys):
    from flowzoo.config.loading import load_recipe
    from flowzoo.runs.build import build_training_run

    settings = data_keys | TOWERS | {"train.steps": 1, "train.batch_size": 7, "method.margin": 0.2, "eval": None}
    run = build_training_run(load_recipe("contrastive", settings))
    run.datamodule.setup("fit")
    batch, net = run.datamodule.get_train_batch(0), run.method.generator.net
    positives = (batch.condition["label"][:, None] == batch.condition["label"]).float()
    compute_contrastive_loss(
        net.embed_images(batch.x), net.embed_texts(batch.condition["text"]), net.scale, positives, 0.2
    ).backward()
    Path("watch.py").write_text(GRADIENT_RECORDER_PLUGIN)
    arguments = ["train", "contrastive", *format_overrides(settings), "trainer.accelerator=cpu", "--plugin", "watch.py"]
    for overrides, ranks in (([], 1), (["train.micro_batch=3"], 2)):
        run_job(*arguments, *overrides, ranks=ranks)
        torch.testing.assert_close(
            torch.load("gradient-0.pt")[0], [p.grad for p in net.parameters()], atol=1e-5, rtol=1e-3
        )


def test_contrastive_model_is_evaluated_by_retrieval_and_rejects_sampling(scorer, data_keys, cli):
    assert flowzoo.load(scorer).metadata.scores["zero_shot"] > 0.95
    status, stdout, _ = cli("eval", scorer, "--data", data_keys["data.path"], "--json")
    assert status == 0 and json.loads(stdout)["zero_shot"] > 0.95 and json.loads(stdout)["image_to_text"] > 0.95
    assert (
        "zero-shot" in cli("eval", scorer)[1] and "generates no samples" in cli("sample", scorer, "--out", "a.png")[2]
    )


def test_steer_and_best_of_control_model_trained_without_captions(scorer, data_keys):
    unconditional_run = flowzoo.train(
        "images", FLOW | {"data.path": data_keys["data.path"], "data.labels": False, "train.steps": 150, "eval": None}
    )
    model = flowzoo.load(unconditional_run)
    for options in ({"steer": 3, "steps": 8}, {"best_of": 8}):
        images = model.sample(32, prompt=[DARK, LIGHT], scorer=scorer, **options)
        assert compute_light_fraction(images[1::2]) - compute_light_fraction(images[::2]) > 0.8
    with pytest.raises(FlowzooError, match="requires `scorer`"):
        model.sample(1, prompt=DARK)


def test_clip_scorer_matches_transformers_cosine_similarity():
    from transformers import AutoTokenizer, CLIPImageProcessor

    clip, images = write_clip("clip"), np.random.default_rng(0).integers(0, 256, (2, 16, 20, 3), dtype=np.uint8)
    pixels = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)(list(images), return_tensors="pt")
    expected = clip(
        **pixels, **AutoTokenizer.from_pretrained("clip")(["a cat", DARK], padding=True, return_tensors="pt")
    )
    actual = load_scorer("clip").compute_agreement(images, ["a cat", DARK], torch.device("cpu"))
    torch.testing.assert_close(actual, (expected.image_embeds * expected.text_embeds).sum(1), atol=1e-4, rtol=0)


SUITE = """
scorer: scorer
samples: 6
slots: {shade: [dark, light]}
tests:
  - {name: shade, kind: minimum, prompt: "a {shade} square", among: shade}
  - {name: wording, kind: invariance, prompt: "a {shade} square", changed: "the photo of a {shade} image", among: shade}
  - {name: lighter, kind: direction, prompt: a dark square, changed: a light square, towards: brighter}
"""


def test_check_suite_reports_result_in_exit_status(flow, scorer, cli):
    shutil.copytree(scorer / "model", "tests/scorer")
    Path("tests/good.yaml").write_text(SUITE)
    assert cli("check", flow, "tests/good.yaml")[0] == 0
    failing_test = (
        "  - {name: <b>, kind: direction, prompt: a light square, changed: a dark square, towards: a light square}"
    )
    Path("tests/bad.yaml").write_text(SUITE + failing_test)
    status, stdout, _ = cli("check", flow, "tests/bad.yaml")
    assert status == 3 and "100.0%" in stdout and stdout.count("FAIL") == 1
    report = Path("flowzoo-check.html").read_text()
    assert "6 of 6 fail" in report and "data:image/png" in report and "<b>" not in report
    Path("tests/bad.yaml").write_text(SUITE.replace("{shade} image", "{shape} image"))
    assert "uses {shape}" in cli("check", flow, "tests/bad.yaml")[2]


@pytest.mark.slow
def test_fine_tuning_imports_no_optional_text_dependency(digits_run):
    code = (
        "import sys, flowzoo, lightning; preloaded = set(sys.modules); "  # torchmetrics imports transformers if it can.
        "flowzoo.train('finetune', {'train.steps': 1}, init=sys.argv[1]); print(*set(sys.modules) - preloaded)"
    )
    imported = {name.partition(".")[0] for name in run_process("-c", code, digits_run).stdout.split()}
    assert "flowzoo" in imported and not {"peft", "diffusers", "transformers"} & imported
