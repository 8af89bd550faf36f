"""Ends a run before its last step, on a signal or when a metric has stopped improving."""

import math
import os
import signal
import sys
import threading
from collections.abc import Mapping
from typing import Any

from ..config.schedule import Span
from ..config.schema import EarlyStopper
from ..errors import Terminated

_NAMES = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "Ctrl-C"}


class StopSignals:
    """Takes SIGTERM and Ctrl-C as requests to stop, which a run does once its work is on the disk."""

    def __init__(self, is_main: bool) -> None:
        self._is_main = is_main
        self._number: signal.Signals | None = None
        self._old_handlers = {number: signal.getsignal(number) for number in _NAMES}
        self.kept: str | None = None  # Says what is safe, while there is nothing to save.

    @property
    def asked(self) -> bool:
        return self._number is not None

    def listen(self) -> None:
        """Sets our handlers. Call it again whenever a trainer has set its own, which would not save."""
        self._handle({signal.SIGTERM: self._ask, signal.SIGINT: signal.SIG_DFL if self.asked else self._ask})

    def close(self) -> None:
        self._handle(self._old_handlers)

    def ending(self, rest: str) -> Terminated:
        number = self._number or signal.SIGTERM  # Another rank got it.
        return Terminated(f"stopped by {_NAMES[number]} {rest}", 128 + number)

    def _ask(self, number: int, _: object) -> None:
        if self.asked:
            return
        self._number = signal.Signals(number)
        # The system's own action, since Python's handlers wait for a collective or a write to end.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._is_main:  # At once, since a launcher may kill this process before it has more to say.
            line = (
                f"\n{_NAMES[self._number]}: {self.kept or 'saving after this step.'} Ctrl-C leaves at once.\n"
            )
            os.write(2, line.encode(sys.getfilesystemencoding(), "backslashreplace"))

    def _handle(self, handlers: Mapping[signal.Signals, Any]) -> None:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


class EarlyStopping:
    """Runs out more than `patience` after the metric's last improvement, like Composer's EarlyStopper."""

    def __init__(self, settings: EarlyStopper, patience: Span) -> None:
        self._settings, self._patience = settings, patience
        self._column = ("" if settings.dataloader_label == "train" else "eval_") + settings.term
        falls = settings.comp in ("less", "lt") if settings.comp else settings.term.endswith("loss")
        self._sign = 1 if falls else -1
        self._best, self.best_step, self.has_run_out = math.inf, 0, False

    def observe(self, step: int, record: Mapping[str, float | None]) -> None:
        """Takes a row of metrics.jsonl, so a resumed run can give it the earlier rows again."""
        if self._column not in record:
            return
        if (value := record[self._column]) is None:
            value = math.nan
        value = self._sign * (
            math.exp(min(value, 700)) if self._settings.monitor == "LanguagePerplexity" else value
        )
        if value < self._best - self._settings.min_delta:
            self._best, self.best_step = value, step
        self.has_run_out = self._patience.is_exceeded(self.best_step, step)
