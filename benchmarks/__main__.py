"""Run flowzoo beside its peers, and write the tables of speed into docs/benchmarks.md.

It takes about two hours. Finished measurements in `--out` are reused, so it can be resumed.
"""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.common import measure_process

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def update_section(name: str, *arguments: object) -> None:
    """Write a benchmark's output between its two markers in the page."""
    tables = measure_process(sys.executable, "-m", f"benchmarks.{name.split()[0]}", *arguments).stdout.strip()
    start, end = f"<!-- {name} -->", "<!-- end -->"
    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(re.sub(f"{start}.*?{end}", lambda _: f"{start}\n{tables}\n{end}", page, flags=re.S), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("fashion", "cifar"):
        parser.add_argument(f"--{name}", nargs=2, required=True, metavar=("TRAIN", "TEST"))
    parser.add_argument("--table", required=True, help="a CSV file")
    parser.add_argument("--python", required=True, help="the Python of an environment with mostlyai-engine 2.7.3")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    update_section(
        "images fashion", *options.fashion, "--seeds", 3, "--longer", "--calls", "--out", options.out / "fashion"
    )
    peer_lr = (options.out / "fashion" / "peer-lr.json").read_text()
    update_section("images cifar", *options.cifar, "--lr", peer_lr, "--out", options.out / "cifar")
    update_section(
        "interfaces",
        options.out / "fashion",
        options.table,
        "--python",
        options.python,
        "--out",
        options.out / "interfaces",
    )
    update_section("step")
