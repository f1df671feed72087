"""Zoo names and the Hub, with a local directory as a fake Hub."""

import json
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

import flowzoo
from flowzoo import FlowzooError, ModelMetadata, Pixels, Sampler, Space
from flowzoo.generators.base import SamplingConfig
from flowzoo.generators.velocity_field import VelocityField
from flowzoo.models.serialization import build_network
from flowzoo.zoo.catalog import ZOO, is_model_name
from tests.support.docs import read_python_examples
from tests.support.pipelines import randomize_parameters, save_pipeline
from tests.support.runs import run_process

COMMIT = "c0ffee00" * 5


class FakeHub:
    def __init__(self):
        self.private, self.revisions = {}, []

    def create_repo(self, repo_id, private, exist_ok):
        self.private.setdefault(repo_id, private)

    def model_info(self, repo_id):
        files = [SimpleNamespace(rfilename=path.name) for path in Path("hub", repo_id).glob("*")]
        return SimpleNamespace(private=self.private[repo_id], siblings=files)

    def upload_folder(self, repo_id, folder_path, commit_message):
        shutil.copytree(folder_path, Path("hub", repo_id), dirs_exist_ok=True)
        return SimpleNamespace(oid=COMMIT)

    def snapshot_download(self, repo_id, revision, allow_patterns, **_):
        self.revisions.append(revision)
        source, snapshot = Path("hub", repo_id), Path("cache", repo_id, COMMIT)
        if not source.is_dir():
            raise huggingface_hub.errors.LocalEntryNotFoundError("not found")
        for name in (path.relative_to(source) for path in source.rglob("*.*")):
            if any(fnmatch(name.as_posix(), pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / name, snapshot / name)
        return str(snapshot)


@pytest.fixture
def hub(monkeypatch):
    hub = FakeHub()
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.fixture
def model():
    space = Space(Pixels((1, 4, 4)), labels=("/a", "b"))
    metadata = {
        "network": {"name": "mlp", "width": 8},
        "data": {"name": "images", "path": "/home/ann/cats", "holdout": "/home/ann/more", "size": 4},
        "features": {"name": "inception", "weights": r"C:\Users\ann\inception.pth"},
        "recipe": "images",
    }
    return Sampler(
        VelocityField(randomize_parameters(build_network("mlp", {"width": 8}, space))),
        space,
        SamplingConfig(steps=2),
        metadata=ModelMetadata(**metadata),
    )


def test_upload_is_private_omits_local_paths_and_round_trips(cli, hub, model):
    flowzoo.save(model, "run")
    Path("run/notes.txt").write_text("private")
    assert cli("export", "run", "--format", "hub", "--out", "me/cats")[0] == 0
    files = {path.name: path.read_bytes() for path in Path("hub/me/cats").iterdir()}
    assert hub.private == {"me/cats": True} and set(files) == {"README.md", "config.json", "model.safetensors"}
    assert b"ann" not in files["README.md"] + files["config.json"]
    downloaded = flowzoo.load("hf:me/cats@v1", device="cpu")
    assert hub.revisions == ["v1", COMMIT] and downloaded.metadata.source == f"hf:me/cats@{COMMIT}"
    assert downloaded.metadata.data == {"name": "images", "holdout": 0, "size": 4} and downloaded.labels == model.labels
    assert np.array_equal(downloaded.sample(3), model.sample(3))
    with pytest.raises(FlowzooError, match="`data`"):
        flowzoo.evaluate("hf:me/cats")


def test_upload_requires_update_to_overwrite_and_public_for_public_repository(hub, model):
    flowzoo.export(model, "me/cats", format="hub", public=True)
    for options, message in [({"update": True}, "is public"), ({"public": True}, "`update`")]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.export(model, "me/cats", format="hub", **options)
    assert flowzoo.export(model, "me/cats", format="hub", public=True, update=True) == f"hf:me/cats@{COMMIT}"


def test_zoo_pipeline_is_pinned_and_saved_copy_records_commit(cli, hub):
    save_pipeline("hub/google/ddpm-cifar10-32")
    exec(read_python_examples("importing.md"), {})
    assert len(hub.revisions[0]) == 40
    card_text = cli("show", "my-copy")[1]
    assert all(text in card_text for text in (f"hf:google/ddpm-cifar10-32@{COMMIT}", "Krizhevsky", "Apache-2.0"))


def test_invalid_model_is_rejected_before_weights_are_downloaded(hub):
    save_pipeline("hub/me/latent")
    Path("hub/me/latent/model_index.json").write_text(json.dumps({"vae": ["diffusers", "AutoencoderKL"]}))
    shutil.copytree("hub/me/latent/unet", "hub/me/other")
    for name, message in [
        ("hf:me/latent", "latent or conditional"),
        ("hf:me/other", "neither a flowzoo model nor"),
        ("hf:me/absent", "cannot be downloaded"),
        ("hf:../cats", "OWNER/NAME"),
        ("cifar-ddpm", "Did you mean 'cifar10-ddpm'"),
    ]:
        with pytest.raises(FlowzooError, match=message):
            flowzoo.load(name)
    assert not list(Path("cache").rglob("*.safetensors"))


def test_commands_accept_zoo_name_unless_local_model_shadows_it(cli, model, monkeypatch):
    name = "fashion-mnist-flow"
    monkeypatch.setattr("flowzoo.zoo.lookup.SHIPPED_DIRECTORY", Path("shipped"))
    flowzoo.save(model, f"shipped/{name}")
    assert all(entry in cli("list")[1] for entry in ZOO)
    assert cli("sample", name, "-n", 8, "--out", name)[0] == 0
    assert is_model_name(name) and is_model_name("hf:a/b") and not is_model_name(f"./{name}")
    assert "fd" in flowzoo.evaluate(name, data=model.sample(32), features="pixels", n=32)
    assert "Zalando" in cli("show", name)[1]
    flowzoo.save(model, f"{name}/model")
    assert not is_model_name(name) and "Zalando" not in cli("show", name)[1]


def test_local_model_loads_without_importing_hub_client(model):
    flowzoo.save(model, "run")
    slow_imports = "{'lightning', 'diffusers', 'huggingface_hub'}"
    run_process(
        "-c", f"import sys, flowzoo; flowzoo.load('run').sample(1); assert not {slow_imports} & set(sys.modules)"
    )


def test_offline_download_fails_without_traceback():
    command = [sys.executable, "-m", "flowzoo", "sample", "hf:nobody/nothing", "--out", "grid.png"]
    process = subprocess.run(command, capture_output=True, text=True)  # The tests run with the Hub offline.
    assert process.returncode == 1 and "cannot be downloaded" in process.stderr and "Traceback" not in process.stderr
