"""Every shipped recipe trains and stores a model. Small local files replace its downloads."""

import numpy as np
import pytest

import flowzoo
from flowzoo.config.loading import list_shipped_recipes, load_recipe
from tests.support.oracles import make_smooth_images
from tests.support.tables import make_people_table
from tests.support.tiny_models import write_bert, write_pipeline

SHORT_RUN = {"train.steps": 2, "train.batch_size": 4, "eval": None, "trainer.accelerator": "cpu"}
NARROW_UNET = {"network.widths": [8, 8, 8, 8], "network.depth": 1}
IMAGES, IDX, ROWS = {"data.path": "images.npz"}, {"data.path": "idx"}, {"data.path": "rows.csv"}
CAPTIONED = IMAGES | {"data.captions": "a {label}"}
WITH_TEACHER = {"teacher": "flow", "method.teacher_steps": 2}
QUICK_RECIPES = ("images", "tensors", "table", "finetune-table", "distill", "meanflow", "text-to-image")
INPUTS = {
    **{name: {} for name in ("quickstart", "moons", "two-gaussians")},
    **dict.fromkeys(("images", "meanflow"), IMAGES),
    **dict.fromkeys(("mnist", "fashion-mnist", "zoo-fashion-flow"), IDX),
    **dict.fromkeys(("table", "itgan", "itgan-quality", "itgan-privacy"), ROWS),
    **dict.fromkeys(("cifar10", "celeba"), IMAGES | NARROW_UNET),
    **dict.fromkeys(("distill", "reflow", "distill-cifar10", "distill-celeba"), WITH_TEACHER),
    "distill-features": WITH_TEACHER | {"method.features": "teacher", "method.warm_start": 0},
    "distill-cifar10-stage2": WITH_TEACHER | {"init": "generator"},
    "distill-table": {"teacher": "adult-flow"},
    "zoo-cifar10-flow": IMAGES | {"train.compile": False, "network.width": 16},
    "zoo-fashion-1step": {"method.warm_start": 1},
    "tensors": {"data.path": "points.npy"},
    "finetune": IMAGES | {"init": "fashion-mnist-flow"},
    "finetune-table": {"init": "adult-flow", "data.path": "adult.csv"},
    "latent": IMAGES | {"data.vae": "flux", "data.size": 8, "network.depth": 1},
    "text-to-image": CAPTIONED | {"data.text_encoder": "bert"},
    "contrastive": CAPTIONED | {"data.text_encoder": "bert", "network.pretrained": False},
    "lora": CAPTIONED | {"init": "flux", "data.size": 8},
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("inputs"))
        np.savez("images.npz", images := make_smooth_images(16, (16, 16), 0), labels := np.arange(16) % 2)
        np.save("points.npy", np.random.default_rng(0).normal(size=(40, 3)))
        (directory / "idx").mkdir()
        for name, array in (("images-idx3", images[..., 0]), ("labels-idx1", labels.astype(np.uint8))):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (directory / f"idx/train-{name}-ubyte").write_bytes(header + array.tobytes())
        make_people_table(200).to_csv("rows.csv", index=False)
        flowzoo.load("adult-flow").sample(200).to_csv("adult.csv", index=False)
        write_bert("bert")
        write_pipeline("flux", "flux")
        flowzoo.train("images", SHORT_RUN | IMAGES | {"network.width": 8}, out="flow")
        flowzoo.train("distill-cifar10", SHORT_RUN | WITH_TEACHER, out="generator")
    return directory


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK_RECIPES else pytest.mark.slow) for name in list_shipped_recipes()],
)
def test_shipped_recipe_trains_and_stores_finite_weights(name, input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    recipe = load_recipe(name)
    has_solver = recipe.sample.steps or "sample.steps" in recipe.automatic_keys or name == "lora"
    sampling = {"sample.steps": 2} if has_solver else {}
    model = flowzoo.load(flowzoo.train(name, SHORT_RUN | sampling | INPUTS[name], out=f"runs/{name}"))
    assert model.metadata.step == 2
    assert all(weight.isfinite().all() for weight in model.generator.parameters())
    assert model.generator.task == "retrieval" or len(model.sample(2)) == 2
