"""The `auto` keys of the `images` recipe."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flowzoo
from flowzoo.config.loading import dump_recipe, load_recipe
from flowzoo.modalities.image.sizing import ACTIVATION_BYTES, TRAINING_FLOPS, choose_training_sizes
from flowzoo.nets.conv import choose_patch
from flowzoo.nets.layers import Layout
from flowzoo.runs import resolve
from flowzoo.runs.build import build_training_run
from flowzoo.utils.compute_budget import ComputeBudget, estimate_compute_budget
from flowzoo.utils.errors import FlowzooError
from tests.support.oracles import make_smooth_images
from tests.support.runs import load_weights

CIFAR = (3, 32, 32)
H100 = SimpleNamespace(multi_processor_count=132, major=9, total_memory=80 * 2**30)


def simulate_gpus(monkeypatch, count=1):
    monkeypatch.setattr(resolve, "count_gpus", lambda options: count)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: H100)


def build_recipe(overrides):
    return build_training_run(load_recipe("images", {"data.path": "images.npz", "eval": None} | overrides)).recipe


def test_default_cpu_run_has_the_smallest_network():
    np.savez("images.npz", make_smooth_images(40, (96, 96), 0))
    recipe = build_recipe({})
    network, train = recipe.network, recipe.train
    assert (network.width, network.depth, network.blocks, train.batch_size, train.lr) == (32, 3, 1, 32, 3e-3)
    assert recipe.sample.steps == 16 and not hasattr(recipe.data, "size") and not recipe.automatic_keys


def test_width_grows_with_the_budget_and_is_limited_by_the_data(monkeypatch):
    simulate_gpus(monkeypatch)

    def choose_width(minutes, gpu_count, example_count=50_000):
        budget = estimate_compute_budget(None, minutes, gpu_count)
        return choose_training_sizes(CIFAR, example_count, budget)["network.width"]

    assert [choose_width(*budget) for budget in ((10, 0), (180, 0), (1, 1), (10, 1))] == [32, 64, 128, 192]
    assert choose_width(10, 1, example_count=500) == 64


@pytest.mark.parametrize("side", [32, 256])
def test_cost_estimates_match_counted_flops_and_activations(side):
    shape = (3, side, side)
    sizes = choose_training_sizes(shape, 10**6, ComputeBudget(6e16, 1, 80 * 2**30))
    options = {name: sizes[f"network.{name}"] for name in ("width", "depth", "blocks")}
    saved_tensors = {}

    def record_tensor(tensor):
        if tensor.shape[:1] == (7,):
            saved_tensors[id(tensor)] = tensor
        return tensor

    net = flowzoo.networks.get("conv")(Layout(shape), **options).to("meta")
    hooks = torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor)
    with FlopCounterMode(display=False) as counter, hooks:
        net(torch.zeros(7, *shape, device="meta"), torch.zeros(7, device="meta")).sum().backward()
    value_count = 7 * (side / choose_patch((side,))) ** 2 * options["width"]
    assert counter.get_total_flops() / value_count / options["width"] == pytest.approx(TRAINING_FLOPS, rel=0.5)
    float32_bytes = sum(tensor.nbytes for tensor in saved_tensors.values())
    assert float32_bytes / value_count / options["blocks"] == pytest.approx(ACTIVATION_BYTES, rel=0.5)


def test_batch_fits_a_small_gpu_and_divides_among_devices():
    def choose_batch_size(gpu_count, gibibytes):
        budget = ComputeBudget(5e17, gpu_count, gibibytes * 2**30)
        return choose_training_sizes((3, 256, 256), 10**5, budget)["train.batch_size"]

    assert choose_batch_size(1, 8) <= choose_batch_size(1, 80) / 8
    assert choose_batch_size(3, 8) == 3 * choose_batch_size(1, 8)


def test_gpu_keeps_the_resolution_unless_a_key_is_given(monkeypatch):
    simulate_gpus(monkeypatch)
    np.savez("images.npz", make_smooth_images(12, (300, 150), 0))
    recipe = build_recipe({"train.batch_size": 5})
    assert (recipe.data.size, recipe.train.batch_size) == ((256, 128), 5) and recipe.network.width >= 64
    recipe = build_recipe({"network.width": 24})
    assert (recipe.network.depth, recipe.train.batch_size) == (3, 32) and not hasattr(recipe.data, "size")


def test_run_sized_for_a_gpu_resumes_unchanged_on_a_cpu(monkeypatch):
    np.savez("images.npz", make_smooth_images(12, (80, 20), 0))
    settings = {"data.path": "images.npz", "eval": None, "train.steps": 2, "trainer.accelerator": "cpu"}
    settings |= {"sample.steps": 1, "network.depth": 1}
    with monkeypatch.context() as patch:
        simulate_gpus(patch)
        patch.setattr("flowzoo.modalities.image.sizing.BASE_VALUE_COUNT", 1e4)
        patch.setattr("flowzoo.modalities.image.sizing.BASE_FLOP_COUNT", 1)
        flowzoo.train("images", settings, out="run")
    stored = load_recipe("run/recipe.yaml")
    assert (stored.data.size, stored.network.width) == ((80, 20), 48)
    flowzoo.train("images", settings | {"train.steps": 3}, out="run")
    assert flowzoo.load("run").metadata.step == 3 and len(load_weights("run")["net.input.weight"]) == 48
    with pytest.raises(FlowzooError, match=r"train\.lr: was 0\.003, now 0\.001"):
        flowzoo.train("images", settings | {"train.steps": 4, "train.lr": 1e-3}, out="run")


def test_shown_recipe_keeps_its_automatic_keys(tmp_path):
    recipe = load_recipe("images", {"train.lr": 1e-3})
    (tmp_path / "copy.yaml").write_text(dump_recipe(recipe))
    assert load_recipe("copy.yaml") == recipe
    assert "network.width" in recipe.automatic_keys and "train.lr" not in recipe.automatic_keys


def test_subclass_of_conv_keeps_its_default_sizes():
    @flowzoo.networks.register("test-conv-subclass")
    class ConvSubclass(flowzoo.networks.get("conv")):
        pass

    np.savez("images.npz", make_smooth_images(12, (16, 16), 0))
    network = build_recipe({"network.name": "test-conv-subclass", "network.depth": 2}).network
    assert (network.width, network.depth, network.blocks) == (None, 2, 1)
