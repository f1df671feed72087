"""The plateau rule of a table's validation loss."""

import math

from flowzoo.modalities.table.plateau import MIN_SELECTABLE_STEP, MIN_STEPS, has_plateaued, is_loss_check_step


def find_stop_step(compute_loss, steps_per_epoch):
    history = []
    for step in filter(is_loss_check_step, range(1, 20_000)):
        history.append({"step": step, "holdout_loss": compute_loss(step)})
        if has_plateaued(history, 0.01, steps_per_epoch):
            return step
    return None


def test_linearly_decreasing_loss_never_plateaus():
    assert find_stop_step(lambda step: 1 - step / 20_000, steps_per_epoch=10) is None


def test_converged_loss_plateaus_after_minimum_steps_and_epochs():
    def compute_loss(step):
        return math.exp(-step / 5)

    assert MIN_STEPS <= find_stop_step(compute_loss, steps_per_epoch=10) < 1.25 * MIN_STEPS
    assert 1500 <= find_stop_step(compute_loss, steps_per_epoch=500) < 1.25 * 1500


def test_rising_loss_stops_early_only_if_table_is_smaller_than_batch():
    def compute_loss(step):
        return abs(math.log(step / 20))

    assert MIN_SELECTABLE_STEP <= find_stop_step(compute_loss, steps_per_epoch=0.5) < 60
    assert find_stop_step(compute_loss, steps_per_epoch=2) >= MIN_STEPS
