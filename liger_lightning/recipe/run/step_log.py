"""Reports a run's steps to the metrics file, the guard's findings, the bar and the console."""

import sys
from collections.abc import Mapping
from typing import SupportsFloat

import tqdm

from ..config.schedule import Interval
from ..storage.run_folder import RunFolder


class StepLog:
    """Keeps a step's record on every rank, and writes it on rank 0."""

    def __init__(self, folder: RunFolder, is_main: bool, console: Interval, progress_bar: bool) -> None:
        self._folder, self._is_main = folder, is_main
        self._console, self._shows_bar = console, progress_bar and is_main
        self._bar: tqdm.tqdm | None = None
        self.record: dict[str, float] = {}
        self.findings: list[dict[str, object]] = []  # The guard's own list, if there is a guard.
        self._findings_written = 0

    def start(self, step: int) -> None:
        self._bar = tqdm.tqdm(
            desc="Training",
            total=self._console.last,
            initial=step,
            unit="step",
            disable=not self._shows_bar,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    def note(self, metrics: Mapping[str, SupportsFloat]) -> None:
        self.record.update({name: float(value) for name, value in metrics.items()})

    def write_step(self, step: int) -> None:
        record, self.record = self.record, {}
        if self._is_main:
            self._folder.append("metrics.jsonl", {"step": step, **record})
        self._write_findings()
        assert self._bar is not None
        self._bar.set_postfix(loss=f"{record['loss']:.4f}", refresh=False)
        self._bar.update()
        if self._console.is_due(step):
            self.say(
                f"step {step}/{self._console.last}: loss {record['loss']:.4f}, "
                f"grad norm {record['grad_norm']:.3g}, rate {record['learning_rate']:.3g}"
            )

    def say(self, line: str) -> None:
        if self._is_main:
            tqdm.tqdm.write(line)
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._write_findings()

    def _write_findings(self) -> None:
        for finding in self.findings[self._findings_written :] if self._is_main else ():
            self._folder.append("findings.jsonl", finding)
            self._findings_written += 1
