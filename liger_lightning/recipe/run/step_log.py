"""Reports a run's steps to the metrics file, the loggers, the guard's findings, the bar and the console."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import SupportsFloat

import tqdm

from ..config.advice import for_recipe
from ..config.schedule import Interval
from ..config.schema import Recipe
from ..storage.run_folder import RunFolder
from .loggers import Log, open_loggers

_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class StepLog:
    """Keeps a step's record on every rank, and writes it on rank 0."""

    def __init__(self, recipe: Recipe, folder: RunFolder, is_main: bool, console: Interval) -> None:
        self._recipe, self._folder, self._is_main, self._console = recipe, folder, is_main, console
        self._bar: tqdm.tqdm | None = None
        self._loggers: list[Log] = []
        self._stack = ExitStack()
        self.record: dict[str, float] = {}
        self._for_loggers: dict[str, float] = {}
        self.findings: list[dict[str, object]] = []  # The guard's own list, if there is a guard.
        self._findings_written = 0

    def open_loggers(self, steps_done: int) -> None:
        """Starts the loggers. Call it on rank 0 alone."""
        self._loggers = open_loggers(self._recipe, self._folder.path, steps_done, self._stack)

    def start(self, step: int) -> None:
        self._bar = tqdm.tqdm(
            desc="Training",
            total=self._console.last,
            initial=step,
            bar_format=_BAR,
            disable=not (self._recipe.progress_bar and self._is_main),
            mininterval=0.1 if sys.stderr.isatty() else 10,
        )

    def note(self, metrics: Mapping[str, SupportsFloat], logged: Mapping[str, float] | None = None) -> None:
        """Adds to the step's record. `logged` has the values under the loggers' names, if those differ."""
        values = {name: float(value) for name, value in metrics.items()}
        self.record |= values
        self._for_loggers |= values if logged is None else logged

    def send_to_loggers(self, step: int) -> None:
        values, self._for_loggers = self._for_loggers, {}
        for log in self._loggers:
            log(values, step)

    def write_step(self, step: int) -> None:
        record, self.record = self.record, {}
        if self._is_main:
            self._folder.append("metrics.jsonl", {"step": step, "loss": record["loss"], **record})
        self._write_findings()
        self.send_to_loggers(step)
        assert self._bar is not None
        term = "reward" if "reward" in record else "loss"
        shown = [f"{term}={record[term]:.4f}"]
        if rate := record.get("throughput/tokens_per_sec"):
            shown.append(f"{rate:,.0f} tokens/s")
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
        self._bar.update()
        if self._console.is_due(step):
            self.say(
                f"step {step}/{self._console.last}: {term} {record[term]:.4f}, "
                f"grad norm {record['grad_norm']:.3g}, rate {record['learning_rate']:.3g}"
            )

    def amend_step(self, step: int) -> None:
        """Adds what has been noted to the record of a step that is written already."""
        record, self.record = self.record, {}
        if self._is_main:
            self._folder.amend("metrics.jsonl", step, record)
        self.send_to_loggers(step)

    def say(self, line: str) -> None:
        if self._is_main:
            tqdm.tqdm.write(line)
            sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._write_findings()
        self._stack.__exit__(*sys.exc_info())  # So that loggers mark a run that failed.

    def _write_findings(self) -> None:
        for finding in self.findings[self._findings_written :] if self._is_main else ():
            self._folder.append("findings.jsonl", finding | {"message": for_recipe(str(finding["message"]))})
            self._findings_written += 1
