"""Reads durations in Composer's notation, and gives the learning rate of each step."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, Protocol

from ..errors import RecipeError
from .schema import Scheduler

_DURATION = re.compile(r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+)\s*([a-z]*)")
_MAY_BE_ZERO = ("scheduler.t_warmup", "eval_interval", "callbacks.early_stopper.patience")
# Each gives the share of the rate that is left once a share of the decay has passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "1-sqrt": lambda passed: 1 - math.sqrt(passed),
}


def parse_duration(value: int | str, key: str) -> tuple[Fraction, str]:
    """Returns the amount and its unit. A bare number counts epochs, as in Composer."""
    match = _DURATION.fullmatch(str(value).strip().lower().replace("_", ""))
    units = ("ba", "ep", "tok") if key == "max_duration" else ("ba", "ep", "tok", "dur")
    if match:
        amount, unit = Fraction(match[1]), match[2] or "ep"
        is_whole_enough = unit in ("ep", "dur") or amount.denominator == 1
        if unit in units and (amount or key in _MAY_BE_ZERO) and is_whole_enough:
            return amount, unit
    share = ", or a share of the run (0.1dur)" if "dur" in units else ""
    raise RecipeError(
        f"`{key}: {value}` is not supported. Give steps (100ba), epochs (2ep) or tokens (5e6tok){share}."
    )


class Clock(Protocol):
    """Measures a run in one unit. Its readings follow from the recipe alone."""

    def after(self, step: int) -> int:
        """Returns the reading once `step` is done."""

    def step_reaching(self, reading: int) -> int:
        """Returns the first step after which the reading is at least this."""


class _StepClock:
    def after(self, step: int) -> int:
        return step

    def step_reaching(self, reading: int) -> int:
        return reading


_STEPS = _StepClock()


class Span(NamedTuple):
    """This is a duration, as a number of steps or of tokens."""

    length: int
    clock: Clock

    def on(self, clock: Clock) -> int:
        """Returns a clock's reading once this much of the run is done."""
        return self.length if clock is self.clock else clock.after(self.clock.step_reaching(self.length))

    def is_exceeded(self, since: int, step: int) -> bool:
        return self.clock.after(step) - self.clock.after(since) > self.length


@dataclass(frozen=True)
class Interval:
    """It is due at the last step, and at each that reaches a multiple of `span`. A span of 0 is never due."""

    span: Span
    last: int

    def is_due(self, step: int) -> bool:
        length, clock = self.span
        return length > 0 and (
            step == self.last or clock.after(step) // length > clock.after(max(step - 1, 0)) // length
        )


@dataclass(frozen=True)
class Schedule:
    """Says what happens at each optimizer step. Steps count from 1."""

    max_duration: int | str
    scheduler: Scheduler
    peak_rate: float
    steps_per_epoch: int
    tokens: Clock

    @cached_property
    def steps(self) -> int:
        return self.span(self.max_duration, "max_duration").on(_STEPS)

    def span(self, value: int | str, key: str) -> Span:
        amount, unit = parse_duration(value, key)
        if unit == "dur":
            size, clock = self.span(self.max_duration, "max_duration")
        else:
            size, clock = (
                self.steps_per_epoch if unit == "ep" else 1,
                self.tokens if unit == "tok" else _STEPS,
            )
        length = int(amount * size)
        return Span(max(length, 1) if amount and key != "scheduler.t_warmup" else length, clock)

    def every(self, value: int | str | None, key: str) -> Interval:
        return Interval(self.span(value, key) if value else Span(0, _STEPS), self.steps)

    @cached_property
    def _warmup(self) -> Span:
        return self.span(self.scheduler.t_warmup or 0, "scheduler.t_warmup")

    @property
    def ends_in_warmup(self) -> bool:
        return self._warmup.clock.after(self.steps - 1) < self._warmup.length

    @cached_property
    def _decay(self) -> tuple[int, int, Clock]:
        """Returns the readings at which the decay starts and ends, and their clock."""
        end = self.span(self.scheduler.t_max or "1dur", "scheduler.t_max")
        if self.scheduler.name != "warmup_stable_decay":
            return self._warmup.on(end.clock), end.length, end.clock
        length, clock = self.span(self.scheduler.t_decay or "0.1dur", "scheduler.t_decay")
        return end.on(clock) - length, end.on(clock), clock

    def check(self) -> None:
        """Refuses a decay that would start before the warm-up has ended."""
        if self.scheduler.name == "warmup_stable_decay" and not self.ends_in_warmup:
            start, _, clock = self._decay
            if start < self._warmup.on(clock):
                raise RecipeError(
                    "`scheduler.t_warmup` and `scheduler.t_decay` together outlast the schedule. "
                    "Shorten one, or raise `max_duration` or `scheduler.t_max`."
                )

    def learning_rate(self, step: int) -> float:
        """Returns a step's rate.

        As in Composer it follows the steps or tokens already done, so a warm-up starts at 0.
        """
        scheduler, peak, warmup = self.scheduler, self.peak_rate, self._warmup
        if (done := warmup.clock.after(step - 1)) < warmup.length:
            return peak * done / warmup.length
        if scheduler.name.startswith("constant"):
            return peak
        start, end, clock = self._decay
        passed = min(max(clock.after(step - 1) - start, 0) / (end - start), 1.0) if end > start else 0.0
        shape = "cosine" if scheduler.name.startswith("cosine") else scheduler.decay_type or "linear"
        floor = scheduler.alpha_f or 0.0
        return peak * (floor + (1 - floor) * _DECAYS[shape](passed))
