"""A run is identified by the content of its inputs, and by the recipe in its checkpoint."""

import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from flowzoo.config.schema import Train
from flowzoo.data.in_memory import get_data_directory, write_by_digest
from flowzoo.modalities.evaluators import get_evaluator_class
from flowzoo.modalities.in_memory import resolve_data_path
from flowzoo.models.checkpoint import RUN_STATE_KEY, is_valid_checkpoint
from flowzoo.reporting.html import Section, write_report
from flowzoo.runs.recipe_recovery import infer_peak_lr
from flowzoo.training.progress import TrainingProgress
from flowzoo.utils.pretrained import download_component, download_config_files
from tests.support.paths import STORED
from tests.support.runs import TINY, load_weights
from tests.support.tiny_models import write_vae

SHORT_RUN = {"train.steps": 2, "train.decay": 0, "train.warmup": 0, "eval": None, "sample.steps": 1}
LARGER_BUDGET = {"train.steps": 4}
VALUES = np.random.default_rng(0).normal(size=(200, 3)).astype("f4")
IMAGES = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype="u1")
LATENT = TINY | SHORT_RUN | {"network.name": "mlp", "train.batch_size": 4}


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("flowzoo.callbacks.report.ReportWriter.write_report", lambda *_: None)


def train_on_array(directory, **overrides):
    Path(directory).mkdir(exist_ok=True)
    np.save(f"{directory}/x.npy", VALUES)
    return flowzoo.train("tensors", TINY | SHORT_RUN | overrides, data=f"{directory}/x.npy", out=f"{directory}/run")


def read_splits(model):
    return get_evaluator_class(model).read_reference(None, None, model)


def get_step(run):
    return flowzoo.load(Path(run, "checkpoints/last.ckpt")).metadata.step


def test_runs_resume_and_evaluate_after_moving_with_their_inputs():
    train_on_array("old")
    flowzoo.train("distill", SHORT_RUN, teacher="old/run", out="old/student")
    flowzoo.train("finetune", SHORT_RUN, init="old/run", out="old/tuned")
    Path("nested").mkdir()
    new = Path("old").rename("nested/new")
    for name in ("run", "student", "tuned"):
        train, validation = read_splits(flowzoo.load(new / name))
        assert (len(train), len(validation)) == (180, 20)
    assert get_step(flowzoo.train("distill", SHORT_RUN | LARGER_BUDGET, teacher=new / "run", out=new / "student")) == 4
    assert get_step(flowzoo.train(new / "tuned/recipe.yaml", LARGER_BUDGET, out=new / "tuned")) == 4
    assert flowzoo.load(new / "tuned").metadata.init["model"] == str((new / "run").resolve())
    renamed = (new / "x.npy").rename("renamed.npy")
    flowzoo.train("tensors", TINY | SHORT_RUN | LARGER_BUDGET, data=renamed, out=new / "run")
    torch.testing.assert_close(
        load_weights(new / "run"), load_weights(train_on_array("other", **LARGER_BUDGET)), atol=0, rtol=0
    )
    with pytest.raises(FlowzooError, match="teacher has changed"):
        flowzoo.train("distill", SHORT_RUN | LARGER_BUDGET, teacher="other/run", data=renamed, out=new / "student")
    with pytest.raises(FlowzooError, match="init: was"):
        flowzoo.train("finetune", SHORT_RUN | LARGER_BUDGET, init="other/run", data=renamed, out=new / "tuned")


def test_latent_run_resumes_after_moving_with_its_vae():
    write_vae("old/vae")
    flowzoo.train("images", LATENT | {"data.vae": "old/vae"}, data=IMAGES, out="old/run")
    Path("old").rename("new")
    assert flowzoo.load("new/run").sample(1).shape == (1, 8, 8, 3)
    with pytest.raises(FlowzooError, match="is an input"):
        flowzoo.evaluate("new/run", report="new/vae/config.json", overwrite=True)
    assert get_step(flowzoo.train("new/run/recipe.yaml", LARGER_BUDGET, out="new/run")) == 4
    write_vae("other", seed=1)
    with pytest.raises(FlowzooError, match="VAE has changed"):
        flowzoo.train("new/run/recipe.yaml", {"data.vae": "other"}, out="new/run")


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems reject such names.")
def test_run_resumes_in_a_directory_whose_name_is_not_utf8():
    directory = os.fsdecode(b"caf\xe9")
    train_on_array(directory)
    assert flowzoo.load(train_on_array(directory, **LARGER_BUDGET)).metadata.step == 4


def test_edited_recipe_is_compared_with_the_checkpoint():
    recipe = train_on_array("project") / "recipe.yaml"
    text = recipe.read_text().replace("  steps: 2", "  steps: 4")
    for old, new, message in [("seed: 0", "seed: 1", "seed: was 0, now 1"), ("width: 16", "width: 8", "width: was 16")]:
        recipe.write_text(text.replace(old, new))
        with pytest.raises(FlowzooError, match=message):
            flowzoo.train(recipe, out=recipe.parent)
    recipe.write_text(text)
    assert get_step(flowzoo.train(recipe, out=recipe.parent)) == 4
    recipe.unlink()
    train_on_array("project", **LARGER_BUDGET)
    assert recipe.read_text() == text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width: 8", "width: 64", "network.width: was 8, now 64"),
        ("lr: 0.003", "lr: 0.5", "train.lr: was 0.003, now 0.5"),
        ("weight_decay: 0.0", "weight_decay: 0.1", "train.weight_decay: was 0.0, now 0.1"),
    ],
)
def test_edit_is_detected_for_a_checkpoint_without_a_recipe(old, new, message):
    shutil.copytree(STORED / "format-1/run", "run")
    recipe = Path("run/recipe.yaml")
    recipe.write_text(recipe.read_text().replace(old, new))
    with pytest.raises(FlowzooError, match=message):
        flowzoo.train(recipe, {"train.steps": 20}, out="run")


PLUGIN_RUN = [
    *("train", "images", "data.name=digits", "network.name=mlp", "network.width=4", "network.depth=1", "eval=null"),
    *("method.name=early", "sample.steps=1", "trainer.limit_val_batches=0", "trainer.num_sanity_val_steps=0"),
    *("--plugin", STORED / "docs-0.1.0/architecture.txt", "--out", "run"),
]


def test_released_run_of_a_subclass_resumes_repeatedly_with_its_original_command(cli):
    shutil.copytree(STORED / "plugin-run-0.1.0", "run")  # Version 0.1.0 dropped the base recipe's method options.
    for step_count in (3, 4):
        assert f"Resuming from step {step_count - 1}" in cli(*PLUGIN_RUN, f"train.steps={step_count}")[2]
        assert get_step("run") == step_count and flowzoo.load("run").generator.prediction == "velocity"
    error = cli(*PLUGIN_RUN, "train.steps=5", "method.prediction=data")[2]
    assert "settings:\n  method.prediction: was velocity, now data\nOnly" in error


def test_new_run_of_a_subclass_resumes_with_its_inherited_options(cli):
    for step_count in (1, 2, 3):
        assert cli(*PLUGIN_RUN, f"train.steps={step_count}")[0] == 0
        assert get_step("run") == step_count and flowzoo.load("run").generator.prediction == "data"


def test_checkpoint_without_a_recipe_is_compared_with_the_report():
    run = train_on_array("a&b")
    checkpoint = torch.load(run / "checkpoints/last.ckpt")
    del checkpoint[RUN_STATE_KEY]
    torch.save(checkpoint, run / "checkpoints/last.ckpt")
    text = (recipe := run / "recipe.yaml").read_text()
    write_report(run / "report.html", "run", "", [Section("Recipe", code=text)])
    recipe.write_text(text.replace("seed: 0", "seed: 1"))
    with pytest.raises(FlowzooError, match=r"settings:\n  seed: was 0, now 1\nOnly"):
        flowzoo.train(recipe, LARGER_BUDGET, out=run)


@pytest.mark.parametrize("budget", [{"steps": 90}, {"minutes": 1}, {"steps": 200, "minutes": 1}])
def test_peak_lr_is_inferred_at_every_step(budget):
    progress, train = TrainingProgress(**budget), Train(lr=0.003, warmup=20, **budget)
    while not progress.is_finished:
        last_lr = train.lr * progress.compute_lr_factor(train.warmup, train.decay)
        progress.advance_step(progress.seconds + 0.4 + progress.step % 3 / 10)
        assert infer_peak_lr(train, progress, last_lr) == 0.003
        if progress.step > train.warmup:
            assert infer_peak_lr(train.model_copy(update={"lr": 0.5}), progress, last_lr) == 0.003


def test_copied_project_uses_copied_data_but_not_unrelated_data():
    train_on_array("original")
    shutil.copytree("original", "copy")
    shutil.copytree("original/run", "unrelated/run")
    np.save("unrelated/x.npy", VALUES + 1)
    assert flowzoo.load("unrelated/run").data_section["path"] == str(Path("original/x.npy").resolve())
    np.save("original/x.npy", VALUES + 2)
    assert len(read_splits(flowzoo.load("copy/run"))[1]) == 20
    with pytest.raises(FlowzooError, match="data has changed"):
        flowzoo.train("copy/run/recipe.yaml", LARGER_BUDGET, data="original/x.npy", out="copy/run")
    assert get_step(flowzoo.train("copy/run/recipe.yaml", LARGER_BUDGET, out="copy/run")) == 4


def test_checkpoint_with_a_flipped_bit_is_rejected_or_reads_the_same():
    content = (STORED / "format-1/run/checkpoints/last.ckpt").read_bytes()
    (path := Path("last.ckpt")).write_bytes(content)
    expected, rng = torch.load(path)["state_dict"], np.random.default_rng(0)
    for offset in rng.integers(content.index(b"PK\1\2"), len(content), 40):  # the archive's index has no checksum
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :])
        if is_valid_checkpoint(path):
            torch.testing.assert_close(torch.load(path, mmap=True)["state_dict"], expected, atol=0, rtol=0)
    weights = max(load_weights(STORED / "format-1/run").values(), key=lambda weight: weight.std())
    path.write_bytes(content.replace(weights.numpy().tobytes(), (weights + 1).numpy().tobytes()))
    with pytest.raises(FlowzooError, match="checksums"):
        flowzoo.load(path)


@pytest.mark.parametrize("changed_file", ["x.npy", "holdout.npy"])
def test_changed_data_has_no_validation_split(changed_file, capsys):
    Path("project").mkdir()
    np.save("project/holdout.npy", VALUES[:20] + 1)
    overrides = {"data.holdout": "project/holdout.npy"} if changed_file == "holdout.npy" else {}
    model = flowzoo.load(train_on_array("project", **overrides))
    assert len(read_splits(model)[1]) == 20
    np.save(f"project/{changed_file}", np.r_[VALUES, VALUES[:1] + 1])
    assert read_splits(model)[1] is None and "data has changed" in capsys.readouterr().err


def test_distillation_reports_that_the_teachers_data_has_changed(capsys):
    teacher, settings = train_on_array("project"), SHORT_RUN | {"data": {"path": "project/x.npy"}}
    for values, is_changed in [(VALUES, False), (VALUES + 1, True)]:
        np.save("project/x.npy", values)
        flowzoo.train("distill", settings, teacher=teacher)
        assert ("data has changed since the teacher" in capsys.readouterr().err) == is_changed


def test_damaged_model_directory_is_rebuilt_with_the_selected_model():
    overrides = {"eval": {"n": 32, "every": 1}}
    run = train_on_array("project", **overrides)
    checkpoint = torch.load(run / "checkpoints/last.ckpt")
    best = next(state["best"] for state in checkpoint["callbacks"].values() if "best" in state)
    best["weights"] = {name: weight + 1 for name, weight in best["weights"].items()}  # unlike the latest weights
    torch.save(checkpoint, run / "checkpoints/last.ckpt")
    weights, config = run / "model/model.safetensors", run / "model/config.json"
    for damage in (
        lambda: os.truncate(weights, 1000),
        lambda: weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4"),
        lambda: config.write_text("{"),
        lambda: config.write_text("{}"),
        lambda: shutil.rmtree(run / "model"),
    ):
        damage()
        torch.testing.assert_close(load_weights(run), best["weights"], atol=0, rtol=0)
        train_on_array("project", **overrides)
        shutil.copytree(run / "model", "copy", dirs_exist_ok=True)
        torch.testing.assert_close(load_weights("copy"), best["weights"], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["recipe.yaml", "metrics.csv", "samples/step-2.png", "logs/id", "model/README.md"])
def test_train_keeps_user_files_that_have_the_names_of_run_files(name):
    Path("project/checkpoints").mkdir(parents=True)
    (path := Path("project", name)).parent.mkdir(exist_ok=True)
    path.write_text("user text")
    with pytest.raises(FlowzooError, match="not empty"):
        flowzoo.train("moons", SHORT_RUN, out="project")
    assert path.read_text() == "user text"


def test_save_keeps_an_edited_card_and_the_model_of_a_run(monkeypatch):
    model = flowzoo.load(run := train_on_array("project"))
    for directory in (run, run / "model"):
        with pytest.raises(FlowzooError, match="model of a run"):
            flowzoo.save(model, directory)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("flowzoo.models.directory.format_card", lambda _: 1 / 0)  # fails after the weights are written
        flowzoo.save(model, "copy")
    flowzoo.save(model, "copy")
    model.metadata.step = 77
    flowzoo.save(model, "copy")
    card = Path("copy/README.md")
    assert "77" in card.read_text()
    card.write_text("user text")
    flowzoo.save(model, "copy")
    assert card.read_text() == "user text"


def test_run_that_failed_before_its_first_checkpoint_restarts(monkeypatch):
    overrides = {"train.save_every": 10}  # so that the model is written before the only checkpoint
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("flowzoo.callbacks.checkpoint.save_checkpoint", lambda *_, **__: 1 / 0)
        train_on_array("project", **overrides)
    assert Path("project/run/model").is_dir() and get_step(train_on_array("project", **overrides)) == 2


def test_python_data_survives_deletion_of_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FLOWZOO_DATA", str(tmp_path / "data"))
    run = flowzoo.train("tensors", TINY | SHORT_RUN, data=VALUES, out="run")
    shutil.rmtree("cache", ignore_errors=True)
    assert len(read_splits(flowzoo.load(run))[1]) == 20
    resolve_data_path(VALUES + 1)  # as `evaluate` does
    (path,) = get_data_directory().iterdir()
    assert resolve_data_path(VALUES) == path and not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077


def test_python_data_in_the_cache_is_copied_out_when_it_is_used(monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FLOWZOO_DATA", str(tmp_path / "data"))
    path = write_by_digest(VALUES, tmp_path / "cache/arrays")  # where earlier versions stored it
    run = flowzoo.train("tensors", TINY | SHORT_RUN, data=path, out="run")
    shutil.rmtree("cache")
    assert len(read_splits(flowzoo.load(run))[1]) == 20
    assert get_step(flowzoo.train(run / "recipe.yaml", LARGER_BUDGET, out=run)) == 4


def test_dataframe_is_stored_outside_the_run_without_pii_values(monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWZOO_DATA", str(tmp_path / "data"))
    emails = [f"person{index}@example.com" for index in range(len(VALUES))]
    frame = pd.DataFrame({"email": emails, "x": VALUES[:, 0], "group": ["a", "b"] * 100})
    for steps in (2, 4):
        run = flowzoo.train("table", TINY | SHORT_RUN | {"train.steps": steps}, data=frame, out="run")
    (path,) = get_data_directory().iterdir()
    stored = pd.read_feather(path)
    assert get_step(run) == 4 and len(stored) == len(frame) and not stored["email"].isin(emails).any()
    assert not list(run.rglob("*.feather"))


class HubHandler(BaseHTTPRequestHandler):
    """Serves `hub/OWNER/NAME/COMMIT/`. The last commit in sorted order is the head of every branch."""

    def do_GET(self):
        parts = urlparse(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        owner, name, action, revision, *file_parts = parts[2:] if is_api else parts
        commits = sorted(Path("hub", owner, name).iterdir())
        snapshot = next((commit for commit in commits if commit.name == revision), commits[-1])
        status, headers = 200, {"X-Repo-Commit": snapshot.name}
        if action == "revision":
            body = json.dumps({"id": f"{owner}/{name}", "sha": snapshot.name, "siblings": self.list_files(snapshot)})
        elif action == "tree":
            body = json.dumps(self.list_files(snapshot))
        elif name.startswith("gated-"):
            status, headers, body = int(name[-3:]), {"X-Error-Code": "GatedRepo"}, ""
        else:
            body = snapshot.joinpath(*file_parts).read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def list_files(self, snapshot):
        return [
            {"type": "file", "path": path.name, "rfilename": path.name, "size": path.stat().st_size}
            | {"oid": hashlib.sha1(path.read_bytes()).hexdigest()}
            for path in snapshot.iterdir()
        ]

    def log_message(self, *_):
        pass


def clear_download_caches():
    """Reset the in-memory download caches, as in a new process."""
    download_component.cache_clear()
    download_config_files.cache_clear()


@pytest.fixture
def hub_endpoint(monkeypatch, tmp_path):
    """Point the real Hub client at a loopback server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        constants |= {"HF_HUB_CACHE": str(tmp_path / "hub-cache"), "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (constants | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield endpoint
        server.shutdown()
    clear_download_caches()


def test_run_resumes_with_its_hub_commits(hub_endpoint):
    first, second = "a" * 40, "b" * 40
    write_vae(f"hub/me/vae/{first}")
    settings = LATENT | {"data.vae": "hf:me/vae"}
    flowzoo.train("images", settings, data=IMAGES, out="run")
    shutil.copytree("run/model", f"hub/me/flow/{first}")
    flowzoo.train("distill", SHORT_RUN, teacher="hf:me/flow", out="student")
    write_vae(f"hub/me/vae/{second}", seed=1)
    clear_download_caches()
    for steps, name in [(3, "hf:me/vae"), (4, f"hf:me/vae@{first}"), (5, "hf:me/vae")]:
        flowzoo.train("images", settings | {"train.steps": steps, "data.vae": name}, data=IMAGES, out="run")
        assert get_step("run") == steps and flowzoo.load("run").space.codec.source == f"hf:me/vae@{first}"
    with pytest.raises(FlowzooError, match="VAE has changed"):
        flowzoo.train("run/recipe.yaml", {"data.vae": f"hf:me/vae@{second}"}, out="run")
    shutil.copytree("run/model", f"hub/me/flow/{second}")
    assert get_step(flowzoo.train("distill", SHORT_RUN | LARGER_BUDGET, teacher="hf:me/flow", out="student")) == 4


@pytest.mark.parametrize("status", [401, 403])
def test_gated_repository_error_names_its_url(status, hub_endpoint):
    (snapshot := Path(f"hub/me/gated-{status}", "a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    with pytest.raises(FlowzooError, match=f"request access at {hub_endpoint}/me/gated-{status}") as raised:
        flowzoo.load(f"hf:me/gated-{status}")
    assert ("hf auth login" in str(raised.value)) == (status == 401)
