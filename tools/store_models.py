"""Write tests/stored/format-N: a tiny model of each kind with its samples, and a run to resume.

Run it once when the format version increases. The files of earlier versions are never regenerated.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
from torch.utils._pytree import tree_map_only

import flowzoo
from flowzoo.models.directory import write_model_directory
from flowzoo.models.redaction import redact_local_paths
from flowzoo.models.serialization import FORMAT_VERSION
from flowzoo.zoo.reading import read_state
from tests.support.oracles import make_smooth_images
from tests.support.stored import RUN_OVERRIDES, compute_model_output
from tests.support.tables import make_people_table
from tests.support.tiny_models import write_bert, write_ddpm, write_pipeline

TARGET = Path(__file__).parent.parent.absolute() / "tests" / "stored" / f"format-{FORMAT_VERSION}"
SMALL = {"network.width": 8, "network.depth": 1}


def train_all_models() -> dict[str, Path]:
    def train_model(recipe: str, keys: dict[str, object], **sections: object) -> Path:
        return flowzoo.train(recipe, {"train.steps": 20, "train.batch_size": 8, "eval": None} | keys, **sections)

    images, rows, points = (
        make_smooth_images(16, (10, 10), 0),
        make_people_table(200),
        np.random.default_rng(0).normal(size=(64, 4)),
    )
    options = {"network.norm": "batch-channel", "network.standardise": True}
    runs = {
        "conv": train_model("images", SMALL, data=images),
        "conv-batch-channel": train_model("images", SMALL | options, data=(images, np.arange(16) % 2)),
        "transformer": train_model(
            "images", SMALL | {"network.name": "transformer", "network.depth": 2, "network.experts": 3}, data=images
        ),
        "unet": train_model("images", {"network.name": "unet", "network.widths": [4], "network.depth": 1}, data=images),
        "arrays": train_model("tensors", SMALL, data=(points[:, :3], points[:, 3:])),
        "mean-flow": train_model("meanflow", SMALL, data=images),
        "table": train_model("table", SMALL, data=rows),
        "it-gan": train_model("itgan", {"network.size": 8, "method.widths": [8]}, data=rows),
    }
    runs["one-step"] = train_model("distill", {"method.modes": 2}, teacher=runs["conv"])
    runs["table-one-step"] = train_model("distill", {"method.width": 8}, teacher=runs["table"])
    write_ddpm("ddpm", prediction_type="v_prediction")
    write_pipeline("parts/flux", "flux")
    text, latent = {"data.captions": "a {label}", "data.text_encoder": write_bert("parts/bert")}, {"data.size": 8}
    labeled, towers = (images, np.array(["cat", "dog"] * 8)), {"network.image": "test_resnet", "network.width": 8}
    return runs | {
        "imported": Path("ddpm"),
        "latent": train_model("latent", SMALL | latent | {"data.vae": "parts/flux"}, data=images),
        "text": train_model("text-to-image", SMALL | text | {"network.fusion": "two-stream"}, data=labeled),
        "contrastive": train_model("contrastive", text | towers | {"network.pretrained": False}, data=labeled),
        "lora": train_model(
            "lora",
            latent
            | {"data.captions": "a", "sample.steps": 2, "train.steps": 2, "train.lr": 0.01, "init": "parts/flux"},
            data=images,
        ),
    }


def store_model(run: Path, name: str) -> None:
    """Write the model of `run` and its samples. Its frozen networks are in the sibling directory `parts`."""
    state = tree_map_only(str, lambda text: text.removeprefix(f"{Path.cwd()}/"), read_state(run))
    if name == "contrastive":  # timm has no tiny model, and two-valued weights compress well.
        state["weights"] = {key: v.sign() * v.abs().mean() if v.ndim > 1 else v for key, v in state["weights"].items()}
    write_model_directory(redact_local_paths(state), TARGET / name)
    np.save(TARGET / name / "samples.npy", compute_model_output(TARGET / name))


if __name__ == "__main__":
    TARGET.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        for name, run in train_all_models().items():
            store_model(run, name)
        shutil.copytree("parts", TARGET / "parts")
        run = flowzoo.train("moons", RUN_OVERRIDES | {"train.steps": 10})
        shutil.copytree(
            run, TARGET / "run", ignore=lambda _, names: set(names) - {"recipe.yaml", "checkpoints", "last.ckpt"}
        )
        np.save(
            TARGET / "run" / "samples.npy",
            compute_model_output(flowzoo.train("moons", RUN_OVERRIDES | {"train.steps": 20})),
        )
