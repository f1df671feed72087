"""No command replaces an input, a model, or a file that flowzoo did not write."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import flowzoo
from flowzoo import FlowzooError
from flowzoo.models.sampling.sampler import Sampler
from flowzoo.runs.output_paths import get_data_paths, require_outside_images
from flowzoo.utils.files import write_text
from flowzoo.utils.output_directory import fill_directory
from flowzoo.utils.outputs import guard_output_file
from tests.support.runs import TINY


def write_output(path, text="new", **options):
    with guard_output_file(Path(path), "samples", **options) as target:
        write_text(target, text)


@pytest.fixture(params=["extended attributes", "state directory"])
def record_store(request, monkeypatch):
    if request.param == "state directory":
        monkeypatch.delattr(os, "setxattr", raising=False)


@pytest.mark.usefixtures("record_store")
def test_only_unmodified_output_is_replaced():
    for text in ("first", "second", "third"):
        write_output("out.csv", text)
        shutil.rmtree(os.environ["FLOWZOO_CACHE"], ignore_errors=True)
    assert [path.name for path in Path().iterdir()] == ["out.csv"] and Path("out.csv").read_text() == "third"
    with pytest.raises(FlowzooError, match="as its report"), guard_output_file(Path("out.csv"), "report"):
        pass
    Path("out.csv").write_text("THIRD")
    with pytest.raises(FlowzooError, match="modified since"):
        write_output("out.csv")
    assert Path("out.csv").read_text() == "THIRD"
    write_output("out.csv", overwrite=True)
    assert Path("out.csv").read_text() == "new"


@pytest.mark.parametrize("alias", ["data/a.csv", "symbolic.csv", "hard.csv", "linked/a.csv", "missing/../data/a.csv"])
def test_input_is_protected_under_every_alias(alias):
    write_output("data/a.csv", "input")  # Even flowzoo's output is protected once it is an input.
    Path("symbolic.csv").symlink_to("data/a.csv")
    Path("hard.csv").hardlink_to("data/a.csv")
    Path("linked").symlink_to("data")
    with pytest.raises(FlowzooError, match="is an input"):
        write_output(alias, inputs=["data/a.csv"], overwrite=True)
    assert Path("data/a.csv").read_text() == "input"


def test_file_created_during_the_command_is_preserved():
    with pytest.raises(FlowzooError, match="did not write"), guard_output_file(Path("a.csv"), "samples") as target:
        Path("a.csv").write_text("mine")
        write_text(target, "samples")
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "cats").mkdir()
    for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (48, 8, 8, 3), np.uint8)):
        Image.fromarray(image).save(directory / f"cats/{index}.png")
    settings = TINY | {"train.steps": 1, "sample.steps": 1, "network.name": "mlp"}
    flowzoo.train("images", settings, data=directory / "cats", eval=None, out=directory / "run")
    (directory / "notes.html").write_text("<!doctype html>\n<p>mine</p>\n</body>\n</html>")
    np.save(directory / "mine.npy", np.zeros(3))
    (directory / "dangling").symlink_to("nowhere")
    return directory


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample run --out cats/1.png --overwrite", "training data"),
        ("sample run --out cats/new.png", "training data"),
        ("sample run --out cats/samples", "training data"),
        ("sample run --out mine.npy", "--overwrite"),
        ("sample run --out run/samples/step-1.png/a.png", "not a directory"),
        ("eval run --report notes.html", "--overwrite"),
        ("eval run --report cats/1.png --overwrite", "is an input"),
        ("eval run --report run/model/config.json --overwrite", "is an input"),
        ("eval cats --data cats --report run/checkpoints/last.ckpt --overwrite", "a model"),
        ("eval cats --data cats --report run/recipe.yaml --overwrite", "a model"),
        ("sample run/model --out run/metrics.csv --overwrite", "a model"),
        ("eval run --report cats", "not a regular file"),
        ("export run --format onnx --out dangling", "exists"),
        ("train moons sweep.seed=[1,2] --out mine.npy", "is a file"),
    ],
)
def test_protected_output_is_rejected_before_sampling(project, cli, monkeypatch, command, message):
    def read_files():
        return {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}

    monkeypatch.chdir(project)
    monkeypatch.setattr(Sampler, "generate_encoded", None)
    (project / "run/samples").mkdir(exist_ok=True)
    (project / "run/samples/step-1.png").touch()
    before = read_files()
    status, _, error = cli(*command.split())
    assert status == 1 and message in error and read_files() == before


def test_commands_replace_their_outputs_and_copied_reports(project, cli):
    for _ in range(2):
        assert cli("sample", project / "run", "-n", 2, "--out", project / "run/grid.png")[0] == 0
        assert cli("eval", project / "run", "-n", 32, "--report", "scores.html")[0] == 0
    shutil.copyfile("scores.html", "copy.html")
    assert cli("eval", project / "run", "-n", 32, "--report", "copy.html")[0] == 0


def test_copied_project_protects_its_data_and_allows_overwrite_in_the_run_directory(project, cli):
    shutil.copytree(project, "copy", symlinks=True)
    status, _, error = cli("sample", "copy/run", "--out", "copy/cats/new.png")
    assert status == 1 and "training data" in error
    Path("copy/run/mine.png").write_text("mine")
    status, _, error = cli("sample", "copy/run", "--out", "copy/run/mine.png")
    assert status == 1 and "--overwrite" in error
    assert cli("sample", "copy/run", "-n", 1, "--out", "copy/run/mine.png", "--overwrite")[0] == 0


def test_empty_file_is_replaced():
    Path("temporary.csv").touch()  # as mktemp and NamedTemporaryFile leave it
    write_output("temporary.csv")
    assert Path("temporary.csv").read_text() == "new"


@pytest.mark.parametrize("data_file", ["MNIST/raw/train-images-idx3-ubyte", "cifar-10-batches-py/data_batch_1"])
def test_samples_may_be_written_next_to_a_public_dataset(data_file):
    write_text(Path(data_file), "data")
    data_paths = get_data_paths(SimpleNamespace(data_section={"path": str(Path.cwd())}))
    require_outside_images(Path("grid.png"), data_paths)
    with pytest.raises(FlowzooError, match="is an input"):
        write_output(data_file, inputs=data_paths, overwrite=True)


KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from flowzoo.utils.files import write_atomically
from flowzoo.utils.output_directory import fill_directory

def move_once(path, target):
    os.rename(path, target)
    os.kill(os.getpid(), signal.SIGKILL)

Path.rename = move_once
with write_atomically(Path("a.npz")) as file, fill_directory(Path("out")) as directory:
    for path in (file, directory / "0.png", directory / "1.png"):
        path.write_text("killed")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="SIGKILL")
def test_killed_command_neither_blocks_the_retry_nor_leaves_files():
    Path("out").mkdir()
    Path(".partial-2024-notes.txt").write_text("mine")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert len(list(Path("out").glob("*.png"))) == 1 and list(Path().glob(".partial-*-a.npz"))
    with fill_directory(Path("out")) as directory:
        (directory / "2.png").write_text("retry")
        write_text(Path("out/.other"), "")  # A live command's partial directory survives another's cleanup.
    write_text(Path("b.npz"), "")
    remaining = sorted(path.as_posix() for path in Path().rglob("*"))
    assert remaining == [".partial-2024-notes.txt", "b.npz", "out", "out/.other", "out/2.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems reject such file names.")
def test_non_utf8_file_names_are_supported(project, cli):
    name = os.fsdecode(b"caf\xe9")
    for label in (name, "dog"):
        shutil.copytree(project / "cats", f"{name}/{label}")
    status, table, _ = cli("data", "inspect", name)
    assert status == 0 and "caf\\udce9" in table
    assert cli("sample", "adult-flow", "-n", 2, "--out", f"{name}.parquet")[0] == 0
    status, _, error = cli("data", "inspect", f"{name}.npz")
    assert status == 1 and "caf\\udce9.npz" in error
