"""Runs that base_run from an `init` model."""

from pathlib import Path

import numpy as np
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from tests.support.faults import inject_before_step, raise_memory_error
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY, load_weights
from tests.support.tables import make_people_table
from tests.support.tiny_models import write_ddpm, write_vae

FROZEN = {"train.steps": 1, "train.lr": 1e-12, "eval": None}
X, T = torch.randn(6, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.linspace(0.1, 0.9, 6)
IMAGES = make_smooth_images(60, (12, 16), 0)


def compute_velocity(model, label=None):
    model = flowzoo.load(model, device="cpu")
    indices = None if label is None else np.full(6, model.space.get_label_index(label))
    return model.generator(X, T, model.space.encode_condition(6, indices, None))


def test_known_labels_keep_embeddings_and_new_labels_start_from_null_label(digits_run, capsys):
    run = flowzoo.train("finetune", FROZEN, init=digits_run, data=(IMAGES, np.array(["7", "cat"] * 30)))
    stderr = capsys.readouterr().err
    assert flowzoo.load(run).labels == ("7", "cat") and flowzoo.load(run).sampling.steps == 8
    torch.testing.assert_close(compute_velocity(run, "7"), compute_velocity(digits_run, "7"))
    torch.testing.assert_close(compute_velocity(run, "cat"), compute_velocity(digits_run))
    assert "New labels: cat." in stderr and "Not loaded: the labels 0, 1, 2" in stderr
    assert "60 images are scaled down to the 8×8 of the init model, typically from 12×16" in stderr
    assert stderr.count("60 images") == 2  # resized, and converted to grayscale


def test_dropping_or_adding_labels_preserves_velocity(digits_run):
    unlabeled = flowzoo.train("finetune", FROZEN, init=digits_run, data=IMAGES)
    labeled = flowzoo.train("finetune", FROZEN, init=unlabeled, data=(IMAGES, np.arange(60) % 2))
    assert flowzoo.load(unlabeled).labels == () and flowzoo.load(labeled).labels == ("0", "1")
    for field in (compute_velocity(unlabeled), compute_velocity(labeled, 1)):
        torch.testing.assert_close(field, compute_velocity(digits_run), atol=1e-5, rtol=0)


def test_only_selected_layers_and_new_label_embeddings_train(digits_run):
    settings = {"train.steps": 5, "train.layers": ["blocks.1"], "eval": None}
    run = flowzoo.train("finetune", settings, init=digits_run, data=(IMAGES, np.array(["a", "b"] * 30)))
    before, after = load_weights(digits_run), load_weights(run)
    changed = {".".join(name.split(".")[1:3]) for name in after if not after[name].equal(before[name])}
    assert changed == {"blocks.1", "context.label_embedding"}
    assert not compute_velocity(run, "a").equal(compute_velocity(run, "b"))
    with pytest.raises(FlowzooError, match=r"'body' matches none.*blocks\.0"):
        flowzoo.train("finetune", settings | {"train.layers": "body"}, init=digits_run, data=IMAGES)


def test_lora_update_has_its_rank_and_resumes_bit_identically(digits_run, monkeypatch):
    settings = {"init": digits_run, "train.steps": 12, "train.lora": 2, "train.save_every": 4, "train.lr": 0.01}
    settings |= {"data.labels": True, "eval.n": 32, "eval.every": 4}
    uninterrupted = flowzoo.train("finetune", settings)
    change = (
        load_weights(uninterrupted / "checkpoints/last.ckpt")["net.input.weight"]
        - load_weights(digits_run)["net.input.weight"]
    )
    assert torch.linalg.matrix_rank(change, atol=1e-5) == 2
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        inject_before_step(patch, 6, raise_memory_error)
        flowzoo.train("finetune", settings, out="resumed")
    assert all("lora" in name for name in torch.load("resumed/checkpoints/last.ckpt")["state_dict"])
    flowzoo.train("finetune", settings, out="resumed")
    for part in ("model", "checkpoints/last.ckpt"):
        torch.testing.assert_close(load_weights(f"resumed/{part}"), load_weights(uninterrupted / part), atol=0, rtol=0)


def test_diffusion_pipeline_fine_tunes_with_new_labels_and_resumes_from_its_recipe():
    write_ddpm("pipeline")
    data = IMAGES, np.arange(60) % 2
    run = flowzoo.train("finetune", FROZEN | {"sample.steps": 2}, init="pipeline", data=data)
    torch.testing.assert_close(compute_velocity(run, 1), compute_velocity("pipeline"), atol=1e-4, rtol=1e-4)
    assert flowzoo.load(flowzoo.train(run / "recipe.yaml", {"train.steps": 2}, out=run)).metadata.step == 2


@pytest.mark.slow
def test_fine_tuned_table_model_matches_new_rows():
    rows = make_people_table(600)
    base_run = flowzoo.train("table", {"train.steps": 60, "eval": None}, data=rows)
    column = next(name for name in rows if rows[name].nunique() == 2)
    value = rows[column].value_counts().index[-1]
    tuned = flowzoo.train(
        "finetune", {"train.steps": 60, "eval": None}, init=base_run, data=rows[rows[column] == value]
    )
    fractions = [(flowzoo.load(run).sample(500)[column] == value).mean() for run in (base_run, tuned)]
    assert fractions[0] < 0.6 and fractions[1] > 0.9


def test_invalid_fine_tuning_is_rejected(digits_run):
    student = flowzoo.train("distill", {"train.steps": 2, "eval": None}, teacher=digits_run, out="student")
    for overrides, message in [({"init": student}, "fine-tune its teacher"), ({}, "needs init=MODEL")]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.train("finetune", overrides, data=IMAGES)
    with pytest.raises(FlowzooError, match="they need init=MODEL"):
        flowzoo.train("quickstart", {"train.lora": 4})
    assert not Path("runs").exists()


def test_latents_match_vae_and_are_cached(monkeypatch):
    vae = write_vae("vae")
    data = flowzoo.ImageData(IMAGES, vae="vae", flip=True, holdout=0, batch_size=60)
    pixels = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 127.5 - 1
    latents, flipped = ((vae.encode(x).latent_dist.mean - 0.1) * 2 for x in (pixels, pixels.flip(3)))
    batch = data.get_train_batch(0).x
    nearest = torch.cdist(batch.flatten(1).double(), torch.cat([latents, flipped]).flatten(1).double()).min(1)
    assert nearest.values.max() < 1e-4 and 15 < (nearest.indices >= 60).sum() < 45
    decoded = (vae.decode(latents / 2 + 0.1).sample.clamp(-1, 1) + 1) * 127.5
    assert np.abs(data.space.codec.decode(latents) - decoded.permute(0, 2, 3, 1).numpy()).max() < 0.51
    monkeypatch.setattr(type(data.space.codec), "encode", None)
    assert flowzoo.ImageData(IMAGES, vae="vae", flip=True, holdout=0, batch_size=60).get_train_batch(0).x.equal(batch)


@pytest.mark.slow
def test_latent_flow_trains_distills_fine_tunes_and_rejects_changed_vae(cli):
    write_vae("vae")
    short = {"train.steps": 4, "train.batch_size": 8, "eval.n": 32, "eval.features": "pixels"}
    images = make_smooth_images(330, (16, 16), 0)
    flow = flowzoo.train("latent", TINY | short | {"data.vae": "vae", "data.size": 8, "sample.steps": 2}, data=images)
    student = flowzoo.train("distill", short | {"eval": None}, teacher=flow)
    tuned = flowzoo.train("finetune", short, init=flow, data=IMAGES)
    assert flowzoo.load(flow).space.shape == (4, 4, 4) and "fd" in flowzoo.load(flow).metadata.scores
    assert [flowzoo.load(run).sample(2).shape for run in (flow, student, tuned)] == [(2, 8, 8, 3)] * 3
    assert flowzoo.evaluate(student, n=32, features="pixels")["fd"] > 0
    with pytest.raises(FlowzooError, match="multiples of 2"):
        flowzoo.train("latent", {"data.vae": "vae", "data.size": 9}, data=images)
    write_vae("vae", seed=1)
    status, _, stderr = cli("sample", flow, "--out", "grid.png")
    assert status == 1 and "not those that the model was trained with" in stderr


def test_rescaled_arrays_are_restandardized_and_reflow_step_count_is_reset():
    x, short = np.random.default_rng(0).normal(size=(500, 2)), {"train.steps": 30, "eval": None}
    flow = flowzoo.train("tensors", TINY | short, data=x)
    reflowed = flowzoo.train("reflow", short | {"train.steps": 1}, teacher=flow)
    model = flowzoo.load(flowzoo.train("finetune", short, init=reflowed, data=1000 + 50 * x))
    assert model.sampling.steps == 32 and model.sample(500).mean() == pytest.approx(1000, abs=20)
