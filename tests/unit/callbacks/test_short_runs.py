"""The checkpoints, preview and validation loss of a short run cost little beside its training."""

import pytest
import torch

import flowzoo
from flowzoo.evaluation import schedule
from flowzoo.evaluation.schedule import EvaluationSchedule
from flowzoo.utils.images import encode_png, make_image_grid
from tests.support.oracles import make_smooth_images
from tests.support.runs import TINY

IMAGES = make_smooth_images(100, (8, 8), 0)
SETTINGS = TINY | {"train.steps": 2, "sample.steps": 2, "eval.features": "pixels"}


def record_calls(monkeypatch, owner, name):
    def record_call(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(("step_count", "expected_steps"), [(10, [10]), (36, [12, 24, 36])])
def test_default_checkpoints_are_at_least_ten_steps_apart(step_count, expected_steps):
    run = flowzoo.train("moons", TINY | {"train.steps": step_count, "train.keep": 99, "eval": None})
    assert sorted(int(path.stem[5:]) for path in run.glob("checkpoints/step-*")) == expected_steps


@pytest.mark.parametrize("evaluation", [{}, {"eval": None}])
def test_preview_shows_the_samples_of_the_memorization_check(monkeypatch, evaluation):
    calls = record_calls(monkeypatch, flowzoo.Sampler, "generate_batches")
    settings = {key: value for key, value in SETTINGS.items() if not (evaluation and key.startswith("eval."))}
    run = flowzoo.train("images", settings | evaluation, data=IMAGES)
    assert [indices for _, indices, *_ in calls] == [range(64)]
    assert (run / "samples/step-2.png").read_bytes() == encode_png(make_image_grid(flowzoo.load(run).sample(64)))


@pytest.mark.parametrize(("is_large_network", "expected_count"), [(False, 160), (True, 10)])
def test_validation_loss_of_a_large_network_fits_the_budget(monkeypatch, is_large_network, expected_count):
    if is_large_network:
        monkeypatch.setitem(schedule.PREVIEW_FLOPS, "cpu", 1)
    calls = record_calls(monkeypatch, flowzoo.Method, "compute_validation_loss")
    run = flowzoo.train("images", SETTINGS, data=IMAGES)
    flowzoo.train(run / "recipe.yaml", {"train.steps": 12}, out=run)  # The losses of a run must stay comparable.
    history = torch.load(run / "checkpoints/last.ckpt")["flowzoo"]["history"]
    evaluation_count = sum("holdout_loss" in row for row in history)
    assert sum(len(batch.x) for _, batch, _ in calls) == expected_count * evaluation_count and evaluation_count >= 2


def test_schedule_without_a_stored_loss_count_has_no_limit():
    state = {"n": 128, "real": 500, "rounds": 4, "spare": 0.0, "feature_cost": 1.0}
    assert EvaluationSchedule.from_state(state) == EvaluationSchedule(128, 500, 4, 0.0, 1.0, None)
