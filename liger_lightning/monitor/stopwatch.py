"""Measures training time: wall time, less the gaps in which the trainer evaluated or saved."""

import time
from typing import cast

import torch

_Mark = float | torch.cuda.Event


def _seconds_between(start: _Mark, end: _Mark) -> float:
    if isinstance(start, torch.cuda.Event):
        return start.elapsed_time(end) / 1000
    return cast(float, end) - start


class Stopwatch:
    """With `device` given, marks are CUDA events: the host may run ahead, and nothing waits for the GPU."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device
        self._since = self._mark()
        self._spans: list[tuple[_Mark, _Mark]] = []
        self._split_spans: list[tuple[_Mark, _Mark]] = []
        self._gap_since: _Mark | None = None
        self._gap_is_left_out = False
        self._pauses_within_batch = 0
        self._waiting_since: float | None = None
        self._evaluating_since: float | None = None
        self._evaluated = 0.0
        self.waited = 0.0

    @property
    def on_device(self) -> bool:
        return self._device is not None

    @property
    def evaluating(self) -> bool:
        return self._evaluating_since is not None

    @property
    def saving(self) -> bool:
        """Returns whether the trainer is in a gap in which it saves, if it does."""
        return self._gap_is_left_out and not self.evaluating

    def open_gap(self, left_out: bool = False) -> None:
        """A batch ended. The time until `close_gap` counts, unless a pause falls in it."""
        self._stop_waiting()
        if self._gap_since is None:
            self._gap_since = self._mark()
        self._gap_is_left_out |= left_out

    def close_gap(self) -> None:
        if self._gap_is_left_out and self._gap_since is not None:
            self._spans.append((self._since, self._gap_since))
            self._since = self._mark()
        self._gap_since, self._gap_is_left_out = None, False

    def pause(self) -> None:
        # Leave out the whole gap: loaders start and old checkpoints are deleted outside any hook.
        if self._gap_since is None or self._pauses_within_batch:
            self._pauses_within_batch += 1
        self.open_gap(left_out=True)

    def unpause(self) -> None:
        if self._pauses_within_batch:
            self._pauses_within_batch -= 1
            if not self._pauses_within_batch:
                self.close_gap()

    def evaluation_starts(self) -> None:
        self.pause()
        self._evaluating_since = time.perf_counter()

    def evaluation_ends(self) -> None:
        if self._evaluating_since is not None:
            self._evaluated += time.perf_counter() - self._evaluating_since
        self._evaluating_since = None
        self.unpause()

    def fetch_starts(self) -> None:
        self.close_gap()
        if self._waiting_since is None:
            self._waiting_since = time.perf_counter()

    def fetch_ends(self) -> None:
        self.close_gap()
        self._stop_waiting()

    def split(self) -> None:
        """Time up to here belongs to the next `lap`."""
        now = self._mark()
        self._split_spans += [*self._spans, (self._since, now)]
        self._spans, self._since = [], now

    def lap(self) -> tuple[float, float]:
        """Returns the seconds of training and of evaluation since the last lap.

        The device must have passed the split.
        """
        trained = sum(_seconds_between(start, end) for start, end in self._split_spans)
        evaluated = self._evaluated
        self._split_spans, self._evaluated, self.waited = [], 0.0, 0.0
        return trained, evaluated

    def _stop_waiting(self) -> None:
        if self._waiting_since is not None:
            self.waited += time.perf_counter() - self._waiting_since
        self._waiting_since = None

    def _mark(self) -> _Mark:
        if self._device is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
