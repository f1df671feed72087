"""Full disks, read-only directories and corrupt checkpoints."""

import errno
import os
import resource
from pathlib import Path

import pytest
import torch

import flowzoo
from flowzoo import FlowzooError
from tests.support.processes import load_run_state
from tests.support.runs import load_weights
from tests.support.short_runs import LAST_CHECKPOINT, SHORT_RUN


def test_full_disk_raises_and_the_run_resumes():
    flowzoo.train("quickstart", SHORT_RUN, out="run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (LAST_CHECKPOINT.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(FlowzooError, match=r"last\.ckpt cannot be written.*Free some space"):
            flowzoo.train("quickstart", SHORT_RUN | {"train.steps": 60}, out="run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert flowzoo.load(LAST_CHECKPOINT).metadata.step == 30 and not list(Path("run").rglob(".partial*"))
    assert flowzoo.load(flowzoo.train("quickstart", SHORT_RUN | {"train.steps": 60}, out="run")).metadata.step == 60


def test_read_only_directory_raises_and_the_run_resumes(monkeypatch):
    def raise_read_only_error(path, *_, **__):  # File permissions do not apply to root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    flowzoo.train("moons", SHORT_RUN, out="run")
    with monkeypatch.context() as patch, pytest.raises(FlowzooError, match=r"Read-only file system.*writable"):
        patch.setattr(Path, "write_text", raise_read_only_error)
        flowzoo.train("moons", SHORT_RUN | {"train.steps": 60}, out="run")
    assert flowzoo.load(flowzoo.train("moons", SHORT_RUN | {"train.steps": 60}, out="run")).metadata.step == 60


def test_resume_falls_back_to_latest_valid_checkpoint(capsys):
    uninterrupted = flowzoo.train("moons", SHORT_RUN)
    flowzoo.train("moons", SHORT_RUN, out="run")
    content = LAST_CHECKPOINT.read_bytes()
    LAST_CHECKPOINT.write_bytes(content[: len(content) // 2])
    with pytest.raises(FlowzooError, match="truncated"):
        flowzoo.load(LAST_CHECKPOINT)
    assert flowzoo.load(LAST_CHECKPOINT.with_name("step-30.ckpt")).metadata.step == 30
    offset = content.index(load_weights("run")["net.input.weight"].numpy().tobytes())
    LAST_CHECKPOINT.with_name("step-30.ckpt").write_bytes(content[:offset] + bytes(8) + content[offset + 8 :])
    flowzoo.train("moons", SHORT_RUN, out="run")
    assert "resumes from step-20.ckpt" in capsys.readouterr().err
    torch.testing.assert_close(load_run_state("run"), load_run_state(uninterrupted), atol=0, rtol=0)
    for path in LAST_CHECKPOINT.parent.iterdir():
        path.write_bytes(b"")
    with pytest.raises(FlowzooError, match="no earlier checkpoint is valid"):
        flowzoo.train("moons", SHORT_RUN, out="run")
