"""When a table's validation loss is computed, and when it has reached a plateau."""

import math
from collections.abc import Mapping, Sequence

from flowzoo.evaluation.metric_specs import VALIDATION_LOSS

CHECK_GROWTH_FACTOR, FIRST_PERIODIC_CHECK_STEP = 1.5, 10
MIN_SELECTABLE_STEP = 30  # An earlier model is untrained, even if a small validation split gives it a low loss.
MIN_STEPS, MIN_EPOCHS = 250, 3
TOLERANCE_FRACTION = 0.05

History = Sequence[Mapping[str, float]]


def is_loss_check_step(step: int) -> bool:
    """Return True at step 1, and then twice each time that the step count grows by `CHECK_GROWTH_FACTOR`."""
    if step < FIRST_PERIODIC_CHECK_STEP:
        return step == 1
    return int(2 * math.log(step, CHECK_GROWTH_FACTOR)) > int(2 * math.log(step - 1, CHECK_GROWTH_FACTOR))


def get_checked_losses(history: History) -> list[float]:
    """Return the validation losses at the check steps."""
    key = VALIDATION_LOSS.key
    return [row[key] for row in history if key in row and is_loss_check_step(int(row["step"]))]


def compute_loss_tolerance(history: History) -> float:
    """Return how far above its minimum the best model's loss may be. Sample quality improves past that minimum."""
    losses = get_checked_losses(history) or [0.0]
    return TOLERANCE_FRACTION * (losses[0] - min(losses))


def has_plateaued(history: History, min_improvement: float, steps_per_epoch: float) -> bool:
    """Return whether the last two checks contributed at most the fraction `min_improvement` of the loss decrease.

    That requires `MIN_STEPS` and `MIN_EPOCHS`, unless the table is smaller than a batch and its loss is rising.
    """
    losses, step = get_checked_losses(history), history[-1]["step"]
    if len(losses) <= 3 or step < MIN_SELECTABLE_STEP:
        return False
    if steps_per_epoch < 1 and min(losses[-2:]) > min(losses) + 2 * compute_loss_tolerance(history):
        return True
    min_step = max(MIN_STEPS, min(MIN_EPOCHS * steps_per_epoch, 10 * MIN_STEPS))
    return step >= min_step and losses[-3] - losses[-1] <= min_improvement * (losses[0] - min(losses))
