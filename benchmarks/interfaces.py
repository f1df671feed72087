"""Each job through the command line and through Python, at two sizes ten times apart, beside its peer."""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import get_or_compute, measure_process, print_table

FLOWZOO, PEER = [sys.executable, "-m", "flowzoo"], [sys.executable, "-m", "benchmarks.torchcfm_peer"]
SAME_NETWORK = Path(__file__).with_name("same_network.py")
HEADER = ["job", "size", "command, s", "call, s", "GB", "peer's process, s", "peer's call, s", "peer's GB"]
TIMED_CALL = """
import time, flowzoo
flowzoo.train, flowzoo.evaluate, flowzoo.TableData, flowzoo.EvaluationCallback
{setup}
start_time = time.monotonic()
{call}
print(time.monotonic() - start_time)
"""


@dataclass
class Case:
    """`OUT` is replaced by a new directory, with an empty cache."""

    job: str
    size: str
    command: list[object]
    call: str
    peer: list[object] | None = None  # prints the duration of its call as {"seconds": ...}
    setup: str = ""

    def measure_times(self) -> list[object]:
        def run_command(*command: object):
            with tempfile.TemporaryDirectory() as out:
                return measure_process(
                    *(str(part).replace("OUT", out) for part in command), FLOWZOO_CACHE=f"{out}/cache"
                )

        process = run_command(*FLOWZOO, *self.command)
        call = float(run_command(sys.executable, "-c", TIMED_CALL.format(setup=self.setup, call=self.call)).stdout)
        peer_results = [None] * 3
        if self.peer:
            peer = run_command(*self.peer)
            peer_results = [peer.seconds, json.loads(peer.stdout.splitlines()[-1])["seconds"], peer.gigabytes]
        return [self.job, self.size, process.seconds, call, process.gigabytes, *peer_results]


def build_training_case(
    job: str, size: str, recipe: str, keys: dict[str, object], peer: list[object] | None = None
) -> Case:
    arguments = [f"{key}={'null' if value is None else value}" for key, value in keys.items()]
    call = f"flowzoo.train({recipe!r}, {keys!r}, out='OUT/run')"
    return Case(job, size, ["train", recipe, *arguments, "--out", "OUT/run"], call, peer)


def build_sampling_case(job: str, model: Path, n: int, suffix: str, peer: list[object] | None) -> Case:
    command = ["sample", model, "-n", n, "--out", f"OUT/samples.{suffix}"]
    return Case(job, f"{n:,}", command, f"flowzoo.load({str(model)!r}).sample({n})", peer)


def write_png_directory(images: np.ndarray, directory: Path) -> Path:
    if not directory.exists():
        directory.mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image.squeeze()).save(directory / f"{index}.png")
    return directory


def build_image_cases(trained: Path, out: Path) -> list[Case]:
    data, cases = trained / "train.npz", []
    images = np.load(data)["arr_0"]
    for steps in (20, 200):
        keys = {"data.path": str(data), "network.name": "torchcfm-peer", "train.optimizer": "adamw", "eval": None}
        peer = [*PEER, "time-steps", data, "OUT", "--steps", steps]
        case = build_training_case(
            "train the peer's U-Net", f"{32 * steps:,} images", "images", keys | {"train.steps": steps}, peer
        )
        case.command += ["--plugin", SAME_NETWORK]
        case.setup = "import benchmarks.same_network"
        cases.append(case)
    for n in (5000, 50_000):
        keys = {"data.path": str(write_png_directory(images[:n], out / f"first-{n}")), "train.steps": 10, "eval": None}
        cases.append(build_training_case("read PNG files, take 10 steps", f"{n:,} files", "images", keys))
    for n in (100, 1000):
        peer = [*PEER, "sample", trained / "torchcfm-0-480.pt", "OUT/samples.npz", "-n", n]
        cases.append(build_sampling_case("sample images", trained / "flowzoo-0-96", n, "npz", peer))
    weights = out / "inception.pth"
    measure_process(
        sys.executable, "-c", f"from tests.support.oracles import *; write_seeded_inception({str(weights)!r})"
    )
    for n in (32, 320):
        real, generated = (
            str(write_png_directory(part, out / f"{name}-{n}"))
            for name, part in (("real", images[:n]), ("generated", images[-n:]))
        )
        command = ["eval", generated, "--data", real, "--weights", weights]
        call = f"flowzoo.evaluate({generated!r}, data={real!r}, weights={str(weights)!r})"
        peer = [sys.executable, "-m", "benchmarks.fidelity_peer", generated, real, weights, n]
        cases.append(Case("FID, KID, IS, precision, recall", f"{n} + {n} images", command, call, peer))
    return cases


def build_table_cases(table: Path, python: Path, out: Path) -> list[Case]:
    header, *rows = table.read_text().splitlines(keepends=True)
    cases = []
    for count in (len(rows) // 10, len(rows)):
        (part := out / f"rows-{count}.csv").write_text("".join([header, *rows[:count]]))
        peer = [python, Path(__file__).with_name("argn_peer.py"), "fit", part, out / f"argn-{count}"]
        cases.append(build_training_case("fit a table", f"{count:,} rows", "table", {"data.path": str(part)}, peer))
    measure_process(*FLOWZOO, "train", "table", f"data.path={table}", "--out", out / "table")
    measure_process(*FLOWZOO, "train", "distill", f"teacher={out / 'table'}", "--out", out / "distill")
    for job, model, counts in (
        ("sample rows", "table", (10**4, 10**5)),
        ("sample rows, distilled", "distill", (10**5, 10**6)),
    ):
        for n in counts:
            peer = [
                python,
                Path(__file__).with_name("argn_peer.py"),
                "sample",
                out / f"argn-{len(rows)}",
                "OUT/rows.csv",
                n,
            ]
            cases.append(build_sampling_case(job, out / model, n, "csv", peer))
    return cases


def measure_startup(model: Path, data: Path, out: Path) -> list[list[object]]:
    expect_failure = ["sh", "-c", '! "$@" 2>/dev/null', "sh"]
    np.savez(small_dataset := out / "small_dataset.npz", np.load(data)["arr_0"][:64])
    commands = {
        '`python -c "import torch"`': [sys.executable, "-c", "import torch"],
        "`--help`": [*FLOWZOO, "--help"],
        "`list`": [*FLOWZOO, "list"],
        "`show images`": [*FLOWZOO, "show", "images"],
        "`train` with an unknown key": [*expect_failure, *FLOWZOO, "train", "images", "trian.steps=1"],
        "`sample -n 4`": [*FLOWZOO, "sample", model, "-n", 4, "--out", out / "grid.png"],
        "`eval` of 64 images on pixels": [
            *FLOWZOO,
            "eval",
            small_dataset,
            "--data",
            small_dataset,
            "--features",
            "pixels",
        ],
    }
    runs = {name: [measure_process(*command) for _ in range(3)] for name, command in commands.items()}
    return [
        [name, statistics.median(run.seconds for run in repeats), repeats[0].gigabytes]
        for name, repeats in runs.items()
    ]


def main(trained: Path, table: Path, python: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    cases = [*build_image_cases(trained, out), *build_table_cases(table, python, out)]
    rows = [get_or_compute(out / f"{case.job}, {case.size}.json", case.measure_times) for case in cases]
    print_table(HEADER, rows)
    print_table(
        ["start-up", "s", "GB"],
        get_or_compute(
            out / "start-up.json", lambda: measure_startup(trained / "flowzoo-0-96", trained / "train.npz", out)
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path, help="the --out of benchmarks.images")
    parser.add_argument("table", type=Path, help="a CSV file")
    parser.add_argument("--python", type=Path, required=True, help="the Python of the table peer's environment")
    parser.add_argument("--out", type=Path, required=True)
    main(**vars(parser.parse_args()))
