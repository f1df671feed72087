"""Runs with feature objectives: micro-batches, resuming, CUDA graphs, and the choice of an independent scorer."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import flowzoo
from flowzoo import FlowzooError
from flowzoo.config.loading import load_recipe
from flowzoo.methods.distillation.feature_maps import TimmFeatures
from flowzoo.modalities.image.evaluator import ImageEvaluator
from flowzoo.models.checkpoint import read_checkpoint
from flowzoo.runs.build import build_training_run
from tests.support.faults import inject_before_step, raise_memory_error
from tests.support.oracles import make_smooth_images
from tests.support.recorded_graph import RecordedGraph, simulate_cuda_graphs
from tests.support.runs import TINY, load_weights

OBJECTIVES = [{"name": "frechet", "refresh_every": 3}, {"name": "sinkhorn", "weight": 2}]
SETTINGS = {"train.steps": 8, "train.batch_size": 64, "method.warm_start": 0, "method.objective": OBJECTIVES}
SETTINGS |= {"method.real_count": 64, "trainer.precision": 32, "eval": None}


@pytest.fixture(scope="module")
def network_weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "test_resnet.pt"
    torch.save(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    return str(path)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, network_weights):
    """A labeled flow that was scored by the network that its students train against."""
    settings = TINY | {"network.name": "mlp", "train.steps": 5}
    settings["eval"] = {"features": "test_resnet@32", "weights": network_weights, "n": 32}
    data = make_smooth_images(400, (16, 16), 0), np.arange(400) % 3
    return flowzoo.train("images", settings, data=data, out=tmp_path_factory.mktemp("runs") / "flow")


@pytest.fixture(scope="module")
def settings(teacher, network_weights):
    features = {"method.features": "test_resnet@24", "method.feature_weights": network_weights}
    return SETTINGS | features | {"teacher": teacher}


@pytest.fixture(scope="module")
def student(tmp_path_factory, settings):
    return flowzoo.train("distill-features", settings, out=tmp_path_factory.mktemp("runs") / "student")


def test_resnet_features_are_means_of_first_three_stages():
    network = timm.create_model("resnet18", zero_init_last=False).eval()
    torch.save(network.state_dict(), "resnet.pt")
    x, config = torch.rand(2, 1, 48, 48) * 2 - 1, network.pretrained_cfg
    h = ((x + 1) / 2 - torch.tensor(config["mean"]).view(3, 1, 1)) / torch.tensor(config["std"]).view(3, 1, 1)
    h, expected = network.maxpool(network.act1(network.bn1(network.conv1(h)))), []
    for stage in (network.layer1, network.layer2, network.layer3):
        expected.append((h := stage(h)).mean((2, 3)))
    feature_map = TimmFeatures("resnet18.a1_in1k@48", Path("resnet.pt"))
    assert feature_map.feature_count == 448
    torch.testing.assert_close(feature_map(x, {}), torch.cat(expected, dim=1), atol=1e-4, rtol=1e-4)


def test_checkpoint_has_moments_but_no_fake_field_or_feature_network(student):
    state_dict = read_checkpoint(student / "checkpoints/last.ckpt")["state_dict"]
    assert {key.split(".")[0] for key in state_dict} == {"generator", "feature_objectives"}


@pytest.mark.slow
def test_run_resumes_exactly_and_rejects_changed_feature_weights(student, settings, monkeypatch):
    settings = settings | {"train.save_every": 4}
    with monkeypatch.context() as patch:
        inject_before_step(patch, 6, raise_memory_error)
        with pytest.raises(MemoryError):
            flowzoo.train("distill-features", settings, out="resumed")
    with monkeypatch.context() as patch:
        patch.setattr("flowzoo.nets.timm_models.hash_weights", lambda weights: "changed")
        with pytest.raises(FlowzooError, match=r"network of method\.features has changed"):
            flowzoo.train("distill-features", settings, out="resumed")
    resumed = flowzoo.train("distill-features", settings, out="resumed")
    torch.testing.assert_close(load_weights(resumed), load_weights(student), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["train.micro_batch", "train.cuda_graph"])
def test_micro_batches_and_cuda_graph_do_not_change_training(student, settings, key, monkeypatch):
    replays = []
    if not torch.cuda.is_available():
        simulate_cuda_graphs(monkeypatch)  # A simulated graph fails on a host synchronization.
    graph_class = torch.cuda.CUDAGraph if torch.cuda.is_available() else RecordedGraph
    replay = graph_class.replay
    monkeypatch.setattr(graph_class, "replay", lambda graph: (replays.append(1), replay(graph)))
    run = flowzoo.train("distill-features", settings | {key: 24 if key == "train.micro_batch" else "auto"})
    actual, expected, initial = (
        torch.cat([value.flatten() for value in load_weights(model).values()])
        for model in (run, student, settings["teacher"])
    )
    assert (actual - expected).norm() < 0.02 * (initial - expected).norm()
    assert bool(replays) == (key == "train.cuda_graph")


def test_run_does_not_inherit_or_accept_training_network_as_scorer(settings, network_weights, monkeypatch):
    monkeypatch.setattr(ImageEvaluator, "get_default_features", lambda codec: "test_resnet")
    monkeypatch.setattr(ImageEvaluator, "fallback_features", ("test_resnet.r160_in1k@64",))
    run = build_training_run(load_recipe("distill-features", settings | {"eval": {"n": 32}}))
    assert run.method.metadata.features["name"] == "pixels"
    explicit = {"eval": {"features": "test_resnet@64", "weights": network_weights}}
    with pytest.raises(FlowzooError, match="cannot score it"):
        build_training_run(load_recipe("distill-features", settings | explicit))


def test_dinov2_replaces_resnet18_as_default_scorer():
    metadata = flowzoo.ModelMetadata(training_features={"resnet18.tv_in1k": "0"})
    features = ImageEvaluator.choose_independent_features(flowzoo.Pixels((3, 32, 32)), [metadata])
    assert features == "vit_small_patch14_dinov2.lvd142m@56"


def test_eval_skips_training_network_unless_it_is_requested(teacher, student, network_weights, monkeypatch, capsys):
    monkeypatch.setattr(ImageEvaluator, "get_default_features", lambda codec: "pixels")
    assert [row["protocol"]["features"] for row in flowzoo.evaluate(teacher, student, n=32)] == ["pixels"] * 2
    flowzoo.evaluate(student, n=32, features="test_resnet@32", weights=network_weights)
    assert "overstate its quality" in capsys.readouterr().err


@pytest.mark.slow
def test_training_features_are_kept_by_init_teacher_soup_and_card(teacher, student, monkeypatch):
    expected = flowzoo.load(student).metadata.training_features
    assert list(expected) == ["test_resnet.r160_in1k"]
    second_stage = build_training_run(load_recipe("distill", {"teacher": teacher, "init": student, "eval": None}))
    assert second_stage.method.metadata.training_features == expected
    for name, features in (("plain", {}), ("trained", expected)):
        flow = flowzoo.load(teacher)
        flow.metadata.training_features, flow.metadata.init = features, {"model": "base", "weights": "0"}
        flowzoo.save(flow, name)
    assert flowzoo.Reflow(flowzoo.load("trained")).metadata.training_features == expected
    monkeypatch.setattr(ImageEvaluator, "get_default_features", lambda codec: "pixels")
    flowzoo.soup(
        "plain",
        "trained",
        out="soup",
        method="uniform",
        n=32,
        data=(make_smooth_images(40, (16, 16), 1), np.arange(40) % 3),
    )
    metadata = flowzoo.load("soup").metadata
    assert (metadata.training_features, metadata.protocol["features"]) == (expected, "pixels")
    assert "trained against: test_resnet.r160_in1k" in Path("soup/README.md").read_text()


def test_student_is_checked_for_memorization_without_evaluation(student):
    history = read_checkpoint(student / "checkpoints/last.ckpt")["flowzoo"]["history"]
    assert "near_copies" in history[-1]
