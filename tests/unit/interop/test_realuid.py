"""RealUID's checkpoints, rebuilt with random weights in torchcfm's network."""

import pytest
import torch
from torchcfm.models.unet import UNetModel

import flowzoo
from flowzoo import FlowzooError


def build_network(size, label_count, seed):
    sizes = {"num_channels": 32, "channel_mult": (1, 2, 2), "num_res_blocks": 1, "num_head_channels": 64}
    net = UNetModel(dim=(3, size, size), class_cond=bool(label_count), num_classes=label_count, **sizes).eval()
    torch.manual_seed(seed)
    for parameter in net.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return net


def get_state_with_head(net):
    return net.state_dict() | {"cls_pred_branch.0.weight": torch.ones(256, 256, 2, 2)}


def test_teacher_loads_from_ema_with_labels():
    raw, ema = (build_network(32, 10, seed) for seed in (0, 1))
    torch.save({"net_model": get_state_with_head(raw), "ema_models": {"0.999": get_state_with_head(ema)}}, "flow.pt")
    model, x, t = flowzoo.load("flow.pt", device="cpu"), torch.randn(2, 3, 32, 32), torch.tensor([0.1, 0.8])
    labels = torch.tensor([model.space.get_label_index(name) for name in ("cat", "truck")])
    torch.testing.assert_close(
        model.generator(x, t, {"label": labels}), ema(t, x, torch.tensor([3, 9])), atol=1e-5, rtol=0
    )


def test_generator_loads_from_ema_in_file_name_at_inferred_size():
    nets = {decay: build_network(64, None, seed) for seed, decay in enumerate(("0.999", "0.9999"))}
    checkpoint = {"gen": {}, "ema_gens": {decay: get_state_with_head(net) for decay, net in nets.items()}}
    torch.save(checkpoint, "faces_ema0.9999.pt")
    model, z = flowzoo.load("faces_ema0.9999.pt", device="cpu"), torch.randn(1, 3, 64, 64)
    assert (model.noise_shape, model.metadata.ema_decay) == ((3, 64, 64), 0.9999)
    torch.testing.assert_close(model.generator(z, {}), z + nets["0.9999"](torch.zeros(1), z), atol=1e-5, rtol=0)
    torch.save(checkpoint, "faces_ema0.5.pt")
    with pytest.raises(FlowzooError, match=r"has the EMA decays .* not 0\.5"):
        flowzoo.load("faces_ema0.5.pt")
