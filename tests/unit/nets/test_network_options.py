"""The mixture of experts, weight standardization and batch-channel normalization."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import flowzoo
from flowzoo.nets.experts import MixtureOfExperts
from flowzoo.nets.micro_batch import MOMENTUM, BatchChannelNorm, StandardizedConv
from tests.support.processes import load_run_state, run_job
from tests.support.runs import TINY, format_overrides, load_weights

SHORT = TINY | {"train.decay": 0, "train.warmup": 0, "sample.steps": 2, "eval": None}


def build_experts(count):
    torch.manual_seed(0)
    layer = MixtureOfExperts(16, count, 0)
    torch.nn.init.normal_(layer.contract.weight)
    return layer, torch.randn(200, 16)


def apply_expert(layer, index, token):
    rows = slice(16 * index, 16 * (index + 1))
    return layer.contract.weight[:, rows] @ functional.silu(layer.expand.weight[rows] @ token)


def test_eval_mode_routes_each_token_to_top_two_experts():
    layer, tokens = build_experts(4)
    for token, actual in zip(tokens, layer.eval()(tokens), strict=True):
        best = layer.gate(token).softmax(0).topk(2)
        expected = sum(weight * apply_expert(layer, index, token) for weight, index in zip(*best, strict=True))
        torch.testing.assert_close(actual, expected / best.values.sum())


def test_training_applies_capacity_random_routing_and_balancing_loss():
    layer, tokens = build_experts(8)
    identical_tokens = tokens[:1].repeat(200, 1)
    best, output = layer.gate(identical_tokens[0]).softmax(0).topk(2), layer(identical_tokens)
    first, second = (
        w / best.values.sum() * apply_expert(layer, i, identical_tokens[0]) for w, i in zip(*best, strict=True)
    )
    used = torch.linalg.lstsq(torch.stack([first, second], 1), output.T).solution.round()
    assert used[0].tolist() == [1] * 50 + [0] * 150 and used[1].sum() == 50 and not used[1, :50].all()
    assert (
        layer.pop_auxiliary_loss().item() == pytest.approx(0.01 * 8 * best.values[0].item())
        and layer.pop_auxiliary_loss() == 0
    )


@pytest.mark.parametrize("training", [False, True])
def test_flops_per_token_are_independent_of_expert_count(training):
    def count_flops(count):
        layer, tokens = build_experts(count)
        with FlopCounterMode(display=False) as counter:
            layer.train(training)(tokens)
        return counter.get_total_flops() - 2 * 200 * 16 * count  # the gate

    assert count_flops(2) == count_flops(8) == count_flops(40)


@pytest.mark.distributed
@pytest.mark.slow
def test_experts_train_on_two_ranks_and_samples_ignore_batch_size():
    run_job(
        "train",
        "quickstart",
        *format_overrides(SHORT),
        "network.name=transformer",
        "network.experts=4",
        "train.steps=10",
        "--out",
        "run",
        ranks=2,
    )
    model = flowzoo.load("run")
    assert model.generator.net.blocks[0].contract.contract.weight.abs().sum() > 0
    assert abs(model.sample(9).astype(int) - model.sample(9, batch_size=2)).max() <= 1


def test_filters_are_standardized_and_statistics_update_once_per_step():
    torch.manual_seed(0)
    convolution, norm, x = StandardizedConv(4, 4, 3), BatchChannelNorm(2, 4), 3 + 2 * torch.randn(2, 4, 5, 5)
    centered = convolution.weight - convolution.weight.mean((1, 2, 3), keepdim=True)
    standardized = centered / centered.flatten(1).norm(dim=1)[:, None, None, None]
    torch.testing.assert_close(convolution(x), functional.conv2d(x, standardized, convolution.bias), atol=1e-4, rtol=0)
    norm(x[:1]), norm(x[1:])
    norm.finish_step(lambda sums: sums)
    torch.testing.assert_close(norm.running_mean, MOMENTUM * x.mean((0, 2, 3)))
    torch.testing.assert_close(
        norm(x), functional.group_norm(functional.batch_norm(x, norm.running_mean, norm.running_var), 2)
    )


@pytest.mark.distributed
@pytest.mark.slow
def test_running_statistics_are_consistent_under_ddp_resume_ema_and_soups():
    keys = SHORT | {
        "network.name": "conv",
        "network.norm": "batch-channel",
        "network.standardise": True,
        "train.batch_size": 2,
    }
    arguments, name = ["train", "quickstart", *format_overrides(keys)], "net.body.layers.0.norm.running_mean"
    for run_name, steps in (("uninterrupted", 8), ("resumed", 3), ("resumed", 8)):
        flowzoo.train("quickstart", keys | {"train.steps": steps}, out=run_name)
    torch.testing.assert_close(load_run_state("resumed")[:3], load_run_state("uninterrupted")[:3], atol=0, rtol=0)
    run_job(*arguments, "train.steps=8", "--out", "two", ranks=2)
    torch.testing.assert_close(load_weights("two"), load_weights("uninterrupted"), atol=2e-3, rtol=0)
    trained_mean = load_run_state("uninterrupted")[0][f"generator.{name}"]
    assert 0.5 < load_weights("uninterrupted")[name].norm() / trained_mean.norm() < 1
    tuned = [
        flowzoo.train(
            "finetune", {"train.steps": 3, "train.batch_size": 1, "seed": seed, "eval": None}, init="uninterrupted"
        )
        for seed in (0, 1)
    ]
    flowzoo.soup(*tuned, out="soup", method="uniform")
    torch.testing.assert_close(
        load_weights("soup")[name], (load_weights(tuned[0])[name] + load_weights(tuned[1])[name]) / 2
    )
