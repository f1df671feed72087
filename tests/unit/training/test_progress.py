"""The learning-rate schedule."""

import pytest

from flowzoo.training.progress import TrainingProgress


def collect_lr_factors(clock, **schedule):
    factors = []
    while not clock.is_finished:
        factors.append(clock.compute_lr_factor(**schedule))
        clock.advance_step(clock.seconds + 1)
    return factors


@pytest.mark.parametrize("budget", [{"steps": 120}, {"minutes": 2}])
def test_lr_factor_has_warmup_plateau_and_linear_decay(budget):
    factors = collect_lr_factors(TrainingProgress(**budget), warmup=4, decay=0.5)
    assert factors[:5] == [0.25, 0.5, 0.75, 1, 1] and factors[60] == 1
    assert (factors[90], factors[-1], len(factors)) == pytest.approx((0.5, 1 / 60, 120))


def test_warmup_is_capped_at_tenth_of_budget():
    assert collect_lr_factors(TrainingProgress(steps=40), warmup=5000, decay=0)[:5] == pytest.approx(
        [0.25, 0.5, 0.75, 1, 1]
    )
