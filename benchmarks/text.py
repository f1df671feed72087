"""Prompts on Fashion-MNIST: the two fusions, the two kinds of guidance, other wordings and other languages."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import flowzoo
from benchmarks.common import RESNET, get_or_compute, print_table
from flowzoo.modalities.image.public_datasets import FASHION_MNIST_LABELS
from flowzoo.modalities.image.readers.idx import read_idx
from flowzoo.zoo.scorers import load_scorer

ITEMS = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
TEMPLATES = [
    "a {label}",
    "a photo of a {label}",
    "an image of a {label}",
    "{label}, on a black background",
    "this is a {label}",
]
GERMAN = ("T-Shirt", "Hose", "Pullover", "Kleid", "Mantel", "Sandale", "Hemd", "Turnschuh", "Tasche", "Stiefelette")
ENDINGS = ("es", "e", "er", "es", "er", "e", "es", "er", "e", "e")
WORDINGS = {
    "as trained": lambda item, light: f"a photo of a {('dark', 'light')[light]} {ITEMS[item]}",
    "unseen": lambda item, light: f"one {ITEMS[item]} that is {('dark', 'light')[light]}, from a shop's catalogue",
    "German": lambda item, light: f"{('dunkl', 'hell')[light]}{ENDINGS[item]} {GERMAN[item]}",
}
MULTILINGUAL = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RUNS = {
    "one-stream": {},
    "two-stream": {"network.fusion": "two-stream"},
    "multilingual": {"data.text_encoder": MULTILINGUAL},
}
STEPS, SAMPLES = 3000, 400


def compute_brightness(images: np.ndarray) -> np.ndarray:
    """Return the mean intensity of each image's foreground pixels."""
    return (images * (images > 20)).sum((1, 2, 3)) / (images > 20).sum((1, 2, 3)).clip(1)


def train_classifier(images: np.ndarray, labels: np.ndarray, path: Path) -> nn.Module:
    """Train a small convolutional classifier on real images, or load it from `path`."""
    torch.manual_seed(0)
    stages = [
        (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.MaxPool2d(2), nn.ReLU()) for a, b in ((1, 16), (16, 32))
    ]
    net = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10))
    if not path.exists():
        optimizer, y = torch.optim.Adam(net.parameters()), torch.tensor(labels)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=2500)
        for rows in torch.randint(len(images), (2500, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(flowzoo.Pixels(()).encode(images[rows])), y[rows]).backward()
            optimizer.step()
            schedule.step()
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path))
    return net.eval().requires_grad_(False)


def main(idx_directory: Path, test: Path, out: Path) -> None:
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    train, test_set = read_idx(idx_directory), np.load(test)
    images, labels = np.asarray(train.values), train.labels
    thresholds = np.array(
        [np.quantile(compute_brightness(images[labels == item]), [0.4, 0.5, 0.6]) for item in range(10)]
    )
    words = np.array(["dark ", "", "light "])[(compute_brightness(images)[:, None] > thresholds[labels][:, ::2]).sum(1)]
    np.savez(data := out / "train.npz", images, np.char.add(words, np.array(ITEMS)[labels]))
    classifier, keys = (
        train_classifier(images, labels, out / "classifier.pt"),
        {"data.path": data, "data.captions": TEMPLATES},
    )

    def predict_classes(samples: np.ndarray) -> np.ndarray:
        return np.concatenate([classifier(x).argmax(1) for x in flowzoo.Pixels(()).encode(samples).split(500)])

    scorer = flowzoo.train("contrastive", keys | {"train.steps": 500}, out=out / "scorer")
    by_class = {"data.name": "fashion-mnist", "data.path": idx_directory, "data.captions": "a photo of a {label}"}

    def measure_zero_shot() -> float:
        run = flowzoo.train("contrastive", by_class | {"train.steps": 500}, out=out / "by-class")
        return flowzoo.evaluate(run, data=(test_set["arr_0"], np.array(FASHION_MNIST_LABELS)[test_set["arr_1"]]))[
            "zero_shot"
        ]

    accuracy = get_or_compute(out / "zero-shot.json", measure_zero_shot)
    print(f"Zero-shot accuracy on {len(test_set['arr_1']):,} test images: {accuracy:.3f}.")
    print(
        f"The classifier's accuracy on them: {(predict_classes(test_set['arr_0']) == test_set['arr_1']).mean():.3f}.\n",
        flush=True,
    )

    def build_row(name: str, wording: str, guidance: float, **options: float) -> list[object]:
        def compute_scores() -> list[float]:
            run = flowzoo.train(
                "text-to-image", keys | RUNS[name] | {"train.steps": STEPS, "eval": None}, out=out / name
            )
            items, light = np.arange(SAMPLES) % 10, np.arange(SAMPLES) // 10 % 2
            prompts = [WORDINGS[wording](*pair) for pair in zip(items, light, strict=True)]
            scorer_option = {"scorer": load_scorer(scorer)} if options else {}
            samples = flowzoo.load(run).sample(SAMPLES, prompt=prompts, guidance=guidance, **scorer_option, **options)
            correct = predict_classes(samples) == items, (compute_brightness(samples) > thresholds[items, 1]) == light
            distance = flowzoo.evaluate(samples, data=test_set["arr_0"][:5000], features=RESNET)["fd"]
            return [correct[0].mean(), correct[1].mean(), (correct[0] & correct[1]).mean(), distance]

        description = ", ".join(f"{key} {value}" for key, value in ({"guidance": guidance} | options).items())
        return [
            name,
            wording,
            description,
            *get_or_compute(out / f"{name}, {wording}, {description}.json", compute_scores),
        ]

    rows = [
        build_row(name, wording, 2)
        for name in RUNS
        for wording in WORDINGS
        if name == "multilingual" or wording != "German"
    ]
    rows += [build_row("one-stream", "as trained", 1), build_row("one-stream", "as trained", 4)]
    rows += [build_row("one-stream", "as trained", 1, steer=1), build_row("one-stream", "as trained", 1, best_of=4)]
    print_table(["model", "wording", "sampling", "class", "shade", "both", "FD"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idx_directory", type=Path, help="Fashion-MNIST's idx files")
    parser.add_argument("test", type=Path, help="an .npz of its test images and their labels")
    parser.add_argument("--out", type=Path, required=True)
    main(**vars(parser.parse_args()))
