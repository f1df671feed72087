"""Settings for tests that interrupt a run in the directory `run`."""

from pathlib import Path

from tests.support.runs import TINY, format_overrides

SHORT_RUN = TINY | {"train.steps": 30, "train.save_every": 10, "eval": None}
ENDLESS_RUN_ARGUMENTS = ["train", "moons", *format_overrides(SHORT_RUN | {"train.steps": 10**6}), "--out", "run"]
LAST_CHECKPOINT = Path("run/checkpoints/last.ckpt")
