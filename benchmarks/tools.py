"""Fine-tuning, soups, export, text and the data tools, through the command line and Python, beside any peer."""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import get_or_compute, measure_process, print_table
from benchmarks.interfaces import FLOWZOO, HEADER, Case, build_sampling_case, build_training_case

PEERS = Path(__file__).with_name("tool_peers.py")
PROMPT = "a photo of a ship"


def write_image_subset(images: Path, n: int, out: Path) -> str:
    if not (path := out / f"images-{n}.npz").exists():
        train = f"flowzoo.ImageData({str(images)!r}, holdout=0).train_dataset.subsample({n})"
        arrays = f"*({train}).get_examples(slice(None))[:2]"
        measure_process(sys.executable, "-c", f"import numpy, flowzoo; numpy.savez({str(path)!r}, {arrays})")
    return str(path)


def write_points(n: int, out: Path) -> str:
    """Write two overlapping classes in 64 dimensions."""
    random = np.random.default_rng(n)
    labels = random.integers(2, size=n)
    np.savez(path := out / f"points-{n}.npz", (random.normal(size=(n, 64)) + 0.3 * labels[:, None]).astype("f"), labels)
    return str(path)


def train_briefly(out: Path, recipe: str, *keys: str) -> str:
    measure_process(*FLOWZOO, "train", recipe, *keys, "train.steps=10", "eval=null", "--out", out)
    return str(out)


def build_data_cases(images: Path, python: Path, out: Path) -> list[Case]:
    cases, validation = [], write_points(1000, out)
    for n in (50, 500):
        data = write_image_subset(images, n, out)
        command = ["data", "cluster", data, "--clusters", 10, "--out", "OUT/labels.csv"]
        call = f"flowzoo.cluster({data!r}, 10, out='OUT/labels.csv')"
        cases.append(Case("cluster", f"{n} images", command, call, [sys.executable, PEERS, "cluster", data, "OUT"]))
    for n in (5000, 50_000):
        data = write_points(n, out)
        command = ["data", "value", data, "--holdout", validation, "--out", "OUT/values.csv"]
        call = f"flowzoo.value({data!r}, holdout={validation!r}, out='OUT/values.csv')"
        cases.append(Case("value", f"{n:,} examples", command, call, [python, PEERS, "value", data, validation, "OUT"]))
    return cases


def build_model_cases(images: Path, out: Path) -> list[Case]:
    cases, data = [], write_image_subset(images, 100, out)
    for n in (2, 20):
        peer = [sys.executable, PEERS, "sample", n, "OUT"]
        cases.append(build_sampling_case("sample `cifar10-ddpm`", Path("cifar10-ddpm"), n, "npz", peer))
    for steps in (3, 30):
        keys = {"init": "cifar10-ddpm", "data.path": data, "data.labels": False, "train.batch_size": 8}
        peer = [sys.executable, PEERS, "finetune", data, steps, "OUT"]
        cases.append(
            build_training_case("fine-tune it", f"{steps} steps", "finetune", keys | {"train.steps": steps}, peer)
        )
    for n in (2, 20):
        keys = "init=fashion-mnist-flow", f"data.path={write_image_subset(images, 500, out)}"
        sweep = train_briefly(out / f"sweep-{n}", "finetune", *keys, f"sweep.seed={list(range(n))}")
        call = f"flowzoo.soup({sweep!r}, out='OUT/soup')"
        cases.append(Case("greedy soup", f"{n} models", ["soup", sweep, "--out", "OUT/soup"], call))
    for model, size in (("fashion-mnist-1step", "1 step"), ("fashion-mnist-flow", "16 steps")):
        call = f"flowzoo.export({model!r}, 'OUT/m.onnx', format='onnx')"
        cases.append(Case("export to ONNX", size, ["export", model, "--format", "onnx", "--out", "OUT/m.onnx"], call))
    captioned = f"data.path={write_image_subset(images, 500, out)}", "data.captions=a photo of a {label}"
    text = train_briefly(out / "text", "text-to-image", *captioned)
    for n in (20, 200):
        command = ["sample", text, "-n", n, "--prompt", PROMPT, "--out", "OUT/samples.npz"]
        cases.append(Case("sample a prompt", str(n), command, f"flowzoo.load({text!r}).sample({n}, prompt={PROMPT!r})"))
    return cases


def main(images: Path, python: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    cases = [*build_data_cases(images, python, out), *build_model_cases(images, out)]
    print_table(HEADER, [get_or_compute(out / f"{case.job}, {case.size}.json", case.measure_times) for case in cases])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="labeled color images of 32 pixels, in any form that flowzoo reads")
    parser.add_argument("--python", type=Path, required=True, help="the Python of an environment with pyDVL 0.10")
    parser.add_argument("--out", type=Path, required=True)
    main(**vars(parser.parse_args()))
