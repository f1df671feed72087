"""The step counter and the elapsed fraction of the budget, which drive every schedule."""

import math
from dataclasses import dataclass


@dataclass
class TrainingProgress:
    """The progress of a run. All ranks hold the same values. The field names are checkpoint keys."""

    steps: int | None = None  # the step budget
    minutes: float | None = None  # the time budget
    step: int = 0
    seconds: float = 0.0
    seconds_before: float = 0.0  # `seconds` at the previous step
    warm_from: tuple[int, float] = (0, 0.0)  # the step and the budget fraction at which the warmup started

    def compute_fraction(self, step: int, seconds: float) -> float:
        """Return the fraction of the budget that is used at `step` and `seconds`."""
        step_fraction = step / self.steps if self.steps else 0.0
        time_fraction = seconds / (60 * self.minutes) if self.minutes else 0.0
        return min(max(step_fraction, time_fraction), 1.0)

    @property
    def fraction(self) -> float:
        """The used fraction of the budget, or 0 without a budget."""
        return self.compute_fraction(self.step, self.seconds)

    @property
    def is_finished(self) -> bool:
        """Whether the budget is exhausted."""
        return self.fraction >= 1

    def estimate_step_count(self) -> int:
        """Return the run's final step at its speed so far, or ten times `step` without a budget."""
        return round(self.step / self.fraction) if self.fraction else 10 * self.step

    def advance_step(self, seconds: float) -> None:
        """Count a step that ended after `seconds` of training time."""
        self.step, self.seconds_before, self.seconds = self.step + 1, self.seconds, seconds

    def is_interval_boundary(self, interval_steps: int | None, interval_count: int) -> bool:
        """Return whether the last step ended an interval.

        Intervals have `interval_steps` steps. If that is None, the budget is divided into `interval_count` of them.
        """
        if interval_steps:
            return self.step % interval_steps == 0
        previous_fraction = self.compute_fraction(self.step - 1, self.seconds_before)
        return math.floor(self.fraction * interval_count + 1e-9) > math.floor(previous_fraction * interval_count + 1e-9)

    def start_lr_decay(self, decay: float) -> None:
        """Set the step budget of an open-ended run so that its last fraction `decay` starts now."""
        self.steps = math.ceil(self.step / (1 - min(decay, 0.9)))

    def restart_warmup(self) -> None:
        """Start a new learning-rate warmup at the current step."""
        self.warm_from = (self.step, self.fraction)

    def compute_lr_factor(self, warmup: int, decay: float, end: float = 1.0) -> float:
        """Return the next step's learning rate as a fraction of the peak, in a phase that ends at the fraction `end`.

        The factor rises for `warmup` steps or a tenth of the phase, whichever is shorter, stays at 1, and falls
        linearly to 0 over the last fraction `decay` of the phase.
        """
        first_step, start = self.warm_from
        next_fraction = self.compute_fraction(self.step + 1, 2 * self.seconds - self.seconds_before)
        warmup_factor = max(
            (self.step - first_step + 1) / max(warmup, 1), 10 * (next_fraction - start) / (end - start or 1)
        )
        decay_factor = (end - self.fraction) / (decay * (end - start)) if decay and end > start else 1.0
        return max(min(warmup_factor, decay_factor, 1.0), 0.0)
