from pathlib import Path

import numpy as np

import flowzoo
from flowzoo.config.loading import load_recipe
from tests.support.runs import TINY, format_overrides, run_process

PLUGIN = """
import numpy as np, torch, flowzoo

@flowzoo.networks.register("affine")
class Affine(torch.nn.Module):
    def __init__(self, layout, gain: float = 1.0):
        super().__init__()
        self.layer, self.gain = torch.nn.Linear(layout.shape[0], layout.shape[0]), gain

    def forward(self, x, t):
        return self.gain * self.layer(x)

@flowzoo.datasets.register("ramp")
def build_ramp_dataset(count: int = 10):
    return flowzoo.TensorData(np.arange(2.0 * count).reshape(count, 2))
"""


def test_help_list_show_and_recipe_errors_import_no_torch():
    code = """
import contextlib, sys
from flowzoo.cli.main import main
for arguments in (["--help"], ["list"], ["show", "images"], ["train", "images", "train.stpes=1"]):
    sys.argv = ["flowzoo", *arguments]
    with contextlib.suppress(SystemExit):
        main()
assert "torch" not in sys.modules and "rich" not in sys.modules
"""
    process = run_process("-c", code)
    assert "quickstart" in process.stdout and "fashion-mnist" in process.stdout
    assert process.stderr == "Error: Unknown key 'train.stpes'. Did you mean 'train.steps'?\n"


def test_inspect_imports_only_torch_or_only_pandas():
    np.save("images.npy", np.arange(20 * 64).astype(np.uint8).reshape(20, 8, 8, 1))
    np.save("points.npy", np.arange(60.0).reshape(30, 2))
    Path("table.csv").write_text("\n".join(["width,height", *(f"{i},{i * i % 7}" for i in range(40))]))
    code = """
import contextlib, sys
from flowzoo.cli.main import main
for path in sys.argv[1:]:
    sys.argv = ["flowzoo", "data", "inspect", path]
    with contextlib.suppress(SystemExit):
        main()
print(*sorted({"lightning", "pandas", "sklearn", "torch", "torch._dynamo"} & set(sys.modules)))
"""
    output = run_process("-c", code, "images.npy", "points.npy").stdout
    assert "8×8×1" in output and "27 examples" in output and output.splitlines()[-1] == "torch"
    output = run_process("-c", code, "table.csv").stdout
    assert "36 rows" in output and output.splitlines()[-1] == "pandas"


def test_train_numbers_run_directories_and_prints_a_working_sample_command(cli):
    for name in ("001-moons", "002-moons"):
        status, out, error = cli("train", "moons", *format_overrides(TINY), "train.steps=2", "eval=null")
        assert (status, out) == (0, "") and f"runs/{name}/report.html" in error
    command = next(line for line in error.splitlines() if "flowzoo sample" in line).split()[1:]
    assert cli(*command)[0] == 0 and np.load("samples.npy").shape == (64, 2)


def test_show_prints_a_loadable_recipe_or_a_model_card(cli, digits_run):
    Path("copy.yaml").write_text(cli("show", "moons")[1], encoding="utf-8")
    assert load_recipe("copy.yaml") == load_recipe("moons")
    assert "name=mlp" in cli("show", digits_run)[1]


def test_plugin_registers_a_network_and_a_dataset(cli):
    Path("mine.py").write_text(PLUGIN)
    keys = ["data.name=ramp", "data.count=50", "network.name=affine", "network.gain=2", "train.steps=2", "eval=null"]
    assert "--plugin" in cli("train", "tensors", *keys)[2]
    assert cli("train", "tensors", *keys, "--plugin", "mine.py", "--out", "run")[0] == 0
    assert cli("sample", "run", "-n", 3, "--out", "a.csv", "--plugin", "mine.py")[0] == 0
    assert flowzoo.load("run").generator.net.gain == 2
    assert np.array_equal(np.loadtxt("a.csv", delimiter=","), flowzoo.load("run").sample(3))


def test_sample_replaces_previous_samples_but_not_training_data(cli, monkeypatch):
    np.save("points.npy", points := np.random.default_rng(0).normal(size=(50, 2)))
    flowzoo.train("tensors", TINY | {"train.steps": 1}, data="points.npy", eval=None, out="run")
    status, _, error = cli("sample", "run", "--out", "points.npy")
    assert status == 1 and "training data" in error and np.array_equal(np.load("points.npy"), points)
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    for n in (3, 5):
        assert cli("sample", "run", "-n", n, "--out=~/new.npy")[0] == 0 and len(np.load("home/new.npy")) == n


def test_show_accepts_plugin_option(cli):
    Path("shown.py").write_text(PLUGIN.replace("affine", "shown").replace("ramp", "slope"))
    Path("mine.yaml").write_text("base: tensors\nnetwork: {name: shown}")
    assert "--plugin" in cli("show", "mine.yaml")[2]
    assert "name: shown" in cli("show", "mine.yaml", "--plugin", "shown.py")[1]


def test_boolean_is_rejected_for_an_integer_key(cli):
    assert "network.width: expected a number" in cli("train", "moons", "network.width=true")[2]


def test_list_names_the_modalities(cli):
    assert {"array", "image", "table"} <= set(cli("list")[1].split("Modalities\n")[1].replace(",", "").split())


def test_inapplicable_sample_key_is_named(cli):
    error = cli("train", "distill", "teacher=fashion-mnist-flow", "eval=null", "sample.solver=heun")[2]
    assert "The recipe has sample.solver=heun; sample.KEY=null" in error
