"""`flowzoo eval` and `flowzoo.evaluate` on images and arrays."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import flowzoo
from flowzoo import FlowzooError
from flowzoo.evaluation.features.base import FeatureExtractor
from flowzoo.evaluation.metrics import scores
from tests.support.oracles import make_smooth_images
from tests.support.runs import run_process

REAL, FAKE = make_smooth_images(80, (6, 6), 0), make_smooth_images(60, (6, 6), 1, contrast=0.7)
FLOATS = np.random.default_rng(0).normal(size=(50, 3))
FRAME = pd.DataFrame(FLOATS, columns=list("abc"))


def write_image_directory(images, name):
    Path(name).mkdir(exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{name}/{index:03d}.bmp")
    return name


def select_metrics(row):
    return {key: value for key, value in row.items() if isinstance(value, float)}


def test_model_metrics_equal_metrics_of_its_samples(digits_run, cli):
    status, output, _ = cli("eval", digits_run, "-n", 100, "--seed", 2, "--solver", "heun", "--steps", 3, "--json")
    row = json.loads(output)
    assert status == 0 and "fid" not in row and {"fd", "kid", "density", "coverage", "novelty"} <= set(row)
    expected = {"features": "pixels", "n_samples": 100, "n_real": 1618, "k": 3, "seed": 2, "solver": "heun", "nfe": 6}
    assert row["protocol"].items() >= expected.items()
    assert "The nearest pairs" in (digits_run / "eval.html").read_text()
    train, validation = (split.get_examples(slice(None))[0] for split in flowzoo.datasets.get("digits")().splits)
    samples = flowzoo.load(digits_run).sample(100, seed=2, solver="heun", steps=3)
    samples_row = flowzoo.evaluate(samples, data=train, holdout=validation, features="pixels")
    assert select_metrics(samples_row) == pytest.approx(select_metrics(row))


def test_directories_arrays_and_statistics_give_equal_metrics():
    expected = select_metrics(flowzoo.evaluate(FAKE, data=REAL, features="pixels"))
    fake_directory, real_directory = write_image_directory(FAKE, "fake"), write_image_directory(REAL, "real")
    assert select_metrics(flowzoo.evaluate(fake_directory, data=real_directory, features="pixels")) == expected
    features = REAL.transpose(0, 3, 1, 2).reshape(80, -1) / 127.5 - 1
    np.savez("stats.npz", mu=features.mean(0), sigma=np.cov(features.T))
    actual = select_metrics(flowzoo.evaluate(FAKE, data="stats.npz", features="pixels"))
    assert actual == pytest.approx({"fd": expected["fd"]})


def test_only_rows_with_equal_protocols_are_ranked(digits_run, cli):
    lines = cli("eval", digits_run, "--all-checkpoints", "-n", 200)[1].splitlines()
    ranking = [(line.split()[0], Path(line.split()[1]).name) for line in lines[1:3]]
    assert ranking == [("1", "step-200.ckpt"), ("2", "step-100.ckpt")]
    output = cli("eval", digits_run, "--steps", "1,4", "-n", 64, "--report", "steps.html")[1]
    assert not output.startswith("rank") and "not ranked together" in output
    assert "Quality against NFE" in Path("steps.html").read_text()


def test_reference_cache_is_invalidated_by_size_content_and_weights(monkeypatch):
    def save_weights(seed):
        torch.manual_seed(seed)
        torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")

    def evaluate_samples(features="test_resnet@32"):
        batch_sizes.clear()
        radius_counts.clear()
        return flowzoo.evaluate(FAKE, data="real", features=features, weights="weights.pth")

    def record_batch_size(self, examples, device):
        batch_sizes.append(len(examples))
        return extract_features(self, examples, device)

    def record_radius_count(points, *arguments):
        radius_counts.append(len(points))
        return compute_radii(points, *arguments)

    batch_sizes, radius_counts, extract_features, compute_radii = (
        [],
        [],
        FeatureExtractor.__call__,
        scores.compute_knn_radii,
    )
    monkeypatch.setattr(FeatureExtractor, "__call__", record_batch_size)
    monkeypatch.setattr(scores, "compute_knn_radii", record_radius_count)
    save_weights(0)
    write_image_directory(REAL, "real")
    first = evaluate_samples()
    assert sum(batch_sizes) == 140
    assert evaluate_samples() == first and (sum(batch_sizes), radius_counts) == (60, [60])
    assert evaluate_samples("test_resnet@24")["fd"] != first["fd"] and sum(batch_sizes) == 140
    stat = Path("real/000.bmp").stat()
    write_image_directory(255 - REAL[:1], "real")
    os.utime("real/000.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    second = evaluate_samples()
    assert second["fd"] != first["fd"] and second["protocol"]["reference"] != first["protocol"]["reference"]
    save_weights(1)
    assert evaluate_samples()["protocol"]["weights"] != second["protocol"]["weights"] and sum(batch_sizes) == 140


def test_memorization_metrics_separate_copies_from_new_images():
    new, validation = make_smooth_images(200, (6, 6), 2), make_smooth_images(200, (6, 6), 3)
    copies_row, new_row = flowzoo.evaluate(REAL[:40], new, data=REAL, holdout=validation, features="pixels")
    assert (copies_row["novelty"], copies_row["near_copies"]) == (0, 1)
    assert new_row["novelty"] == pytest.approx(1, abs=0.05) and new_row["near_copies"] < 0.15


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {"data": REAL}, "`sources` is empty"),
        ([FAKE[:8]], {"data": REAL}, "8 samples"),
        ([FAKE], {"data": REAL[:8]}, "8 real examples"),
        ([FAKE], {"data": REAL, "n": 70}, "fewer than the 70"),
        ([FAKE], {"data": "stats.npz"}, "7 dimensions"),
        (["stats.npz"], {"data": REAL}, "only be the reference"),
        ([FLOATS], {"data": "stats.npz"}, "for images only"),
        ([FAKE], {"data": "stats.npz", "holdout": REAL}, "require images as `data`"),
        ([FAKE], {}, "real data as `data`"),
        ([FAKE[:, :5]], {"data": REAL}, "one shape"),
        ([FAKE], {"data": REAL, "holdout": make_smooth_images(40, (7, 7), 0)}, "validation examples have"),
        ([FAKE / 255], {"data": REAL}, "must be uint8"),
        ([FAKE], {"data": REAL / 255}, "must be uint8"),
        ([FAKE], {"data": REAL, "holdout": REAL / 255}, "must be uint8"),
        ([FLOATS, FAKE], {"data": FLOATS}, "must be uint8"),
        ([FAKE, FRAME], {"data": REAL}, "source 2 is read as 'table'"),
        ([FAKE, "missing.csv"], {"data": REAL}, "missing.csv does not exist"),
        ([FAKE], {"data": REAL, "steps": 3}, "`steps` is 3"),
        ([FAKE], {"data": REAL, "steps": []}, "`steps` must not be empty"),
        ([FAKE], {"data": REAL, "target": "a"}, "`target` does not apply"),
        ([FRAME], {"data": FRAME}, "`features` does not apply"),
        ([FLOATS + np.nan], {"data": FLOATS}, "non-finite"),
    ],
)
def test_invalid_sample_set_request_is_rejected(sources, options, message):
    np.savez("stats.npz", mu=np.zeros(7), sigma=np.eye(7))
    with pytest.raises(FlowzooError, match=message):
        flowzoo.evaluate(*sources, features="pixels", **options)


def test_invalid_model_request_is_rejected(digits_run):
    with pytest.raises(FlowzooError, match="0 samples"):
        flowzoo.evaluate(digits_run, n=0)
    large = make_smooth_images(40, (16, 16), 0)[..., :1]
    with pytest.raises(FlowzooError, match="differ in size"):
        flowzoo.evaluate(digits_run, large, data=large, features=torch.nn.AdaptiveAvgPool2d(2))
    diverged = flowzoo.load(digits_run)
    diverged.generator.net.output.bias.fill_(torch.nan)
    with pytest.raises(FlowzooError, match="non-finite samples"):
        flowzoo.evaluate(diverged)


def test_mismatched_feature_weights_are_rejected():
    weights = timm.create_model("test_resnet").state_dict()
    torch.save({f"module.{key}": value for key, value in weights.items()}, "weights.pth")
    with pytest.raises(FlowzooError, match=r"the weights of .* lacks"):
        flowzoo.evaluate(FAKE, data=REAL, features="test_resnet@32", weights="weights.pth")


def test_statistics_file_with_images_uses_images_for_all_metrics_except_frechet_distance():
    statistics = {"mu": np.zeros(108), "sigma": np.eye(108)}
    np.savez("statistics.npz", **statistics)
    np.savez("combined.npz", REAL, **statistics)
    statistics_row, combined_row, images_row = (
        flowzoo.evaluate(FAKE, data=data, features="pixels") for data in ("statistics.npz", "combined.npz", REAL)
    )
    assert select_metrics(combined_row) == select_metrics(images_row) | {"fd": statistics_row["fd"]}


def test_evaluating_sample_sets_imports_neither_lightning_nor_pandas():
    np.save("images.npy", REAL)
    np.save("floats.npy", FLOATS)
    script = (
        "import sys, flowzoo\n"
        "for path in ('images.npy', 'floats.npy'): flowzoo.evaluate(path, data=path, features='pixels')\n"
        "print(sorted({'lightning', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    assert run_process("-c", script).stdout.strip() == "[]"


def test_named_dataset_is_preprocessed_like_training_data():
    overrides = {"data.size": [8, 16], "data.fit": "pad", "data.holdout": 0, "train.steps": 1, "network.width": 8}
    run = flowzoo.train("quickstart", overrides | {"sample.steps": 1}, eval=None)
    named_row, default_row = (flowzoo.evaluate(run, data=data, features="pixels", n=32) for data in ("digits", None))
    assert named_row["fd"] == default_row["fd"]
