"""The peers of flowzoo's tools, as commands. Each prints the duration of its call as JSON.

It imports nothing of flowzoo, since pyDVL needs a separate environment.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

DDPM = "google/ddpm-cifar10-32"


def cluster_images(images: str, out: str):
    import timm
    import torch
    from PIL import Image
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    yield
    net = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    transform = timm.data.create_transform(224, crop_pct=1, interpolation="bicubic")
    x = torch.stack([transform(Image.fromarray(image)) for image in np.load(images)["arr_0"]])
    with torch.no_grad():
        features = torch.nn.functional.normalize(torch.cat([net(part) for part in x.split(16)]))
    np.savetxt(f"{out}/labels.csv", KMeans(10, n_init=10).fit_predict(PCA(min(64, len(x))).fit_transform(features)))


def compute_values(train: str, validation_path: str, out: str):
    from pydvl.valuation import Dataset, KNNShapleyValuation
    from sklearn.neighbors import KNeighborsClassifier

    yield
    data, validation = (Dataset(*np.load(path).values()) for path in (train, validation_path))
    valuation = KNNShapleyValuation(KNeighborsClassifier(10), validation, progress=False).fit(data)
    np.savetxt(f"{out}/values.csv", valuation.result.values)


def sample_ddim(n: str, out: str):
    from diffusers import DDIMPipeline

    yield
    pipeline = DDIMPipeline.from_pretrained(DDPM)
    pipeline.set_progress_bar_config(disable=True)
    np.savez(f"{out}/samples.npz", pipeline(int(n), num_inference_steps=20, output_type="np").images)


def finetune_ddpm(images: str, steps: str, out: str, batch_size: str = "8"):
    """The loop of diffusers' unconditional example: AdamW, clipping and an EMA."""
    import torch
    from diffusers import DDPMPipeline, EMAModel

    yield
    pipeline = DDPMPipeline.from_pretrained(DDPM)
    net, data = pipeline.unet.train(), torch.from_numpy(np.load(images)["arr_0"]).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer, ema = torch.optim.AdamW(net.parameters(), 1e-4), EMAModel(net.parameters())
    for _ in range(int(steps)):
        x, levels = data[torch.randint(len(data), (int(batch_size),))], torch.randint(1000, (int(batch_size),))
        noise = torch.randn_like(x)
        (net(pipeline.scheduler.add_noise(x, noise, levels), levels).sample - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(net.parameters())
    ema.copy_to(net.parameters())
    pipeline.save_pretrained(Path(out, "pipeline"))


if __name__ == "__main__":
    jobs = {"cluster": cluster_images, "value": compute_values, "sample": sample_ddim, "finetune": finetune_ddpm}
    job = jobs[sys.argv[1]](*sys.argv[2:])
    next(job)  # A job yields once its imports are done.
    start_time = time.monotonic()
    next(job, None)
    print(json.dumps({"seconds": time.monotonic() - start_time}))
