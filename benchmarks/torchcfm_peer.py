"""The peer: torchcfm's small U-Net, with attention only at 7×7 or 8×8, batch 32, Adam and a warmed-up EMA."""

import argparse
import copy
import itertools
import json
import time
from collections.abc import Iterator

import numpy as np
import torch
from torchcfm import ConditionalFlowMatcher
from torchcfm.models.unet import UNetModel


def make_network(shape: tuple[int, ...]) -> torch.nn.Module:
    return UNetModel(dim=shape, num_channels=32, num_res_blocks=1, attention_resolutions=str(shape[-1] // 4))


def iterate_training(data: str, lr: float) -> Iterator[tuple[float, tuple[int, ...], torch.nn.Module]]:
    """After each step, yield the elapsed seconds, the image shape and the EMA network."""
    images = torch.from_numpy(np.load(data)["arr_0"]).permute(0, 3, 1, 2).contiguous()
    net, matcher = make_network(tuple(images.shape[1:])), ConditionalFlowMatcher(sigma=0)
    ema, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), lr)
    step, start_time = 0, time.monotonic()
    while True:
        x1 = images[torch.randint(len(images), (32,))] / 127.5 - 1
        t, x, velocity = matcher.sample_location_and_conditional_flow(torch.randn_like(x1), x1)
        optimizer.zero_grad()
        (net(t, x) - velocity).square().mean().backward()
        optimizer.step()
        step += 1
        with torch.no_grad():
            decay = min(0.999, (1 + step) / (10 + step))
            torch._foreach_lerp_(list(ema.parameters()), list(net.parameters()), 1 - decay)
        yield time.monotonic() - start_time, tuple(images.shape[1:]), ema


def train_network(data: str, checkpoint_times: list[int], lr: float, out: str) -> None:
    """Save `OUT-SECONDS.pt` at each of `checkpoint_times`. The learning rate is constant, so one run suffices."""
    loop = iterate_training(data, lr)
    for seconds in checkpoint_times:
        _, shape, ema = next(state for state in loop if state[0] >= seconds)
        torch.save({"shape": shape, "weights": ema.state_dict()}, f"{out}-{seconds}.pt")


@torch.no_grad()
def sample_images(model: str, n: int, steps: int, out: str) -> None:
    stored = torch.load(model)
    net, batches = make_network(stored["shape"]).eval(), []
    net.load_state_dict(stored["weights"])
    for x in torch.randn(n, *stored["shape"]).split(32):
        for step in range(steps):
            x = x + net(torch.full((len(x),), step / steps), x) / steps
        batches.append(((x + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1))
    np.savez(out, torch.cat(batches).numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "time-steps", "sample"])
    parser.add_argument("source", help="an .npz to train on, or the weights to sample from")
    parser.add_argument("out")
    parser.add_argument("--seconds", type=int, nargs="+", default=[480])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    start_time = time.monotonic()
    if arguments.job == "train":
        train_network(arguments.source, arguments.seconds, arguments.lr, arguments.out)
    elif arguments.job == "time-steps":
        list(itertools.islice(iterate_training(arguments.source, arguments.lr), arguments.steps))
    else:
        sample_images(arguments.source, arguments.n, arguments.steps, arguments.out)
    print(json.dumps({"seconds": time.monotonic() - start_time}))
