"""Reads durations in Composer's notation, and gives the learning rate of each step."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from ..errors import RecipeError
from .schema import Scheduler

_DURATION = re.compile(r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*([a-z]*)")
_MAY_BE_ZERO = ("scheduler.t_warmup", "eval_interval", "callbacks.early_stopper.patience")


def parse_duration(value: int | str, key: str) -> tuple[Fraction, str]:
    """Returns the amount and its unit. A bare number counts epochs, as in Composer."""
    match = _DURATION.fullmatch(str(value).strip().lower().replace("_", ""))
    units = ("ba", "ep") if key == "max_duration" else ("ba", "ep", "dur")
    if match:
        amount, unit = Fraction(match[1]), match[2] or "ep"
        if unit in units and (amount or key in _MAY_BE_ZERO) and (unit != "ba" or amount.denominator == 1):
            return amount, unit
    share = ", or a share of the run (0.1dur)" if "dur" in units else ""
    raise RecipeError(f"`{key}: {value}` is not supported. Give steps (100ba) or epochs (2ep){share}.")


@dataclass(frozen=True)
class Interval:
    """An interval is due every `steps` steps and at the last, or never if `steps` is 0."""

    steps: int
    last: int

    def is_due(self, step: int) -> bool:
        return self.steps > 0 and (step % self.steps == 0 or step == self.last)


@dataclass(frozen=True)
class Schedule:
    """Says what happens at each optimizer step. Steps count from 1."""

    max_duration: int | str
    scheduler: Scheduler
    peak_rate: float
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.to_steps(self.max_duration, "max_duration")

    def to_steps(self, value: int | str, key: str) -> int:
        amount, unit = parse_duration(value, key)
        steps = int(amount * (self.steps if unit == "dur" else self.steps_per_epoch if unit == "ep" else 1))
        return max(steps, 1) if amount and key != "scheduler.t_warmup" else steps

    @property
    def warmup(self) -> int:
        return self.to_steps(self.scheduler.t_warmup or 0, "scheduler.t_warmup")

    def learning_rate(self, step: int) -> float:
        """Returns a step's rate.

        As in Composer it follows the steps already done, so a warm-up starts at 0.
        """
        scheduler, peak, done = self.scheduler, self.peak_rate, step - 1
        if done < self.warmup:
            return peak * done / self.warmup
        if scheduler.name.startswith("constant"):
            return peak
        span = self.to_steps(scheduler.t_max or "1dur", "scheduler.t_max") - self.warmup
        passed = min((done - self.warmup) / span, 1.0) if span > 0 else 0.0
        left = (1 + math.cos(math.pi * passed)) / 2 if scheduler.name.startswith("cosine") else 1 - passed
        floor = scheduler.alpha_f or 0.0
        return peak * (floor + (1 - floor) * left)

    def every(self, value: int | str | None, key: str) -> Interval:
        return Interval(self.to_steps(value, key) if value else 0, self.steps)
