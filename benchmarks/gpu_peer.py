"""torchcfm's CIFAR-10 recipe: its U-Net at batch size 128, with flips, Adam, clipping and an EMA."""

import copy
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torchcfm import ConditionalFlowMatcher
from torchcfm.models.unet.unet import UNetModelWrapper

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LR_WARMUP_STEPS = 200  # The recipe's 5,000 steps, and its cold EMA, would spoil a run of ten minutes.


def build_network(width: int) -> torch.nn.Module:
    options = {"channel_mult": [1, 2, 2, 2], "num_heads": 4, "num_head_channels": width // 2, "dropout": 0.1}
    return UNetModelWrapper((3, 32, 32), width, num_res_blocks=2, attention_resolutions="16", **options)


def iterate_training(
    images: np.ndarray, width: int, batch_size: int, lr: float, optimized: bool
) -> Iterator[torch.nn.Module]:
    """Yield the EMA network after each step.

    The published loop is float32. `optimized` adds bfloat16, `torch.compile` with CUDA graphs, fused Adam and a
    multi-tensor EMA.
    """
    net, matcher = build_network(width).to(DEVICE), ConditionalFlowMatcher(sigma=0)
    ema = copy.deepcopy(net).eval()
    optimizer = torch.optim.Adam(net.parameters(), lr, fused=optimized or None)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / LR_WARMUP_STEPS, 1))
    on_gpu = DEVICE == "cuda"
    forward = torch.compile(net, mode="reduce-overhead") if optimized and on_gpu else net
    data = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    workers = {"num_workers": 4, "persistent_workers": True, "pin_memory": True} if on_gpu else {}
    loader = torch.utils.data.DataLoader(data, batch_size, shuffle=True, drop_last=True, **workers)
    ema_weights, weights = (list(module.state_dict().values()) for module in (ema, net))
    for step, x1 in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        x1 = x1.to(DEVICE, non_blocking=True)
        x1 = torch.where(torch.rand(batch_size, 1, 1, 1, device=DEVICE) < 0.5, x1.flip(3), x1)
        x0, t = torch.randn_like(x1), torch.rand(batch_size, device=DEVICE)
        t, x, velocity = matcher.sample_location_and_conditional_flow(x0, x1, t)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=optimized):
            loss = (forward(t, x) - velocity).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        decay = min(0.9999, (1 + step) / (10 + step))
        if optimized:
            torch._foreach_lerp_(ema_weights, weights, 1 - decay)
        else:
            for ema_weight, weight in zip(ema_weights, weights, strict=True):
                ema_weight.copy_(ema_weight * decay + weight * (1 - decay))
        yield ema


@torch.no_grad()
def sample_images(net: torch.nn.Module, count: int, step_count: int) -> np.ndarray:
    """Return uint8 images from Euler's method."""
    batches = []
    for x in torch.randn(count, 3, 32, 32, device=DEVICE).split(1000):
        with torch.autocast(DEVICE, torch.bfloat16):
            for step in range(step_count):
                x = x + net(x.new_full((len(x),), step / step_count), x).float() / step_count
        batches.append(((x + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu())
    return torch.cat(batches).numpy()
