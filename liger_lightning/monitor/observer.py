"""Follows a fit for all the monitors at once, so that together they read the device once a step.

An adapter tells the observer of batches, losses and pauses. The observer wraps `optimizer.step` to learn of
the last moment before an update. There it sends every number of the step to the host in one copy, and it
reads that copy when the step ends, while the GPU is still busy with the update.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import exchange, out_of_memory
from .exchange import GatheredValues, StepValues
from .guard import Guard
from .instrument import FitInfo, Instrument, StepRecord
from .memory import Memory
from .models import is_causal, put_back_shards, trained_model
from .patches import Patches
from .stopwatch import Stopwatch
from .throughput import SPARED, Throughput
from .tokens import TokenCounter, named_tensors

_Kind = TypeVar("_Kind", bound=Instrument)
Log = Callable[[dict[str, float], dict[str, float]], None]
"""It takes the metrics for the loggers, and those for the progress bar."""


class Observer:
    """It passes a trainer's events on to the instruments, for the length of one fit."""

    def __init__(
        self,
        instruments: Sequence[Instrument],
        fit: FitInfo,
        keeps_gradients: bool = True,
        on_error: Callable[[BaseException], None] | None = None,
        wraps_step: bool = True,
    ) -> None:
        """Prepares the instruments for one fit.

        Args:
            keeps_gradients: Whether the gradients last until the step ends.
            on_error: Hears of each error inside an optimizer's step.
            wraps_step: Without it, the adapter calls `before_update` and `after_update` itself.
        """
        self._wraps_step = wraps_step
        self._instruments, self._fit = instruments, fit
        self._keeps_gradients, self._on_error = keeps_gradients, on_error
        throughput = _only(Throughput, instruments)
        self._memory, self._guard = _only(Memory, instruments), _only(Guard, instruments)
        put_back_shards(fit.model)
        for instrument in instruments:
            instrument.start(fit)
        window = throughput.costs.window if throughput and throughput.costs else None
        self._counter = TokenCounter(is_causal(trained_model(fit.model)), window)
        runs_ahead = fit.device.type == "cuda" and not fit.syncs_every_step
        self.stopwatch = Stopwatch(fit.device if runs_ahead else None)
        if self._guard:
            self._guard.allow_for_saves(lambda: self.stopwatch.saving)
        self.patches = Patches()
        self._in_step = False
        self._spared_before: Sequence[int] = (0, 0, 0)
        self._uncounted: list[dict[str, Tensor]] = []
        self._values: StepValues | None = None
        self._sent: GatheredValues | None = None

    def step_starts(self) -> None:
        """Starts the step afresh, which forgets an attempt that ran out of memory."""
        self._in_step = True
        self._counter.reset()
        self._spared_before = self._fit.spared_work()
        self._uncounted, self._values, self._sent = [], None, None
        for optimizer in self._fit.optimizers() if self._wraps_step else ():
            self.patches.wrap(optimizer, "step", functools.partial(self._step_optimizer, optimizer))
        for instrument in (self._memory, self._guard):
            if instrument:
                instrument.step_starts()

    def batch_starts(self, batch: object) -> None:
        if not self._in_step:
            self.step_starts()
        # Counted after the forward is queued, when the GPU is not waiting for the host.
        self._uncounted.append(dict(named_tensors(batch)))
        self._values = None

    def backward_starts(self, loss: Tensor) -> None:
        """Notes a loss that is about to be differentiated.

        The mean of a step's losses should be the step's loss.
        """
        self._values = None
        if self._memory:
            self._memory.backward_starts()
        if self._guard:
            self._guard.evidence.losses.append(loss.detach().float().mean())
        self._count_batches()

    def add_loss_terms(self, terms: object) -> None:
        if self._guard:
            self._guard.evidence.add_terms(terms)

    def clipping_starts(self, optimizer: Optimizer) -> None:
        if self._guard and self._in_step:
            self._guard.measure(optimizer)

    def gradients_ready(self) -> StepValues:
        """Packs the step's values. An adapter may call it early, while the GPU is still in backward."""
        if self._values is None:
            self._count_batches()
            values = self._counter.totals(self._fit.device) | {"waited": self.stopwatch.waited}
            spared = zip(SPARED, self._fit.spared_work(), self._spared_before, strict=True)
            values |= {name: now - before for name, now, before in spared}
            if self._memory:
                self._memory.gradients_ready()
                if exchange.world_size() > 1:
                    values |= self._memory.columns()
            if self._guard:
                values |= self._guard.columns()
            self._values = StepValues(values, self._fit.device)
        return self._values

    def step_ends(self, number: int, planned: float | None, log: Log) -> None:
        sent = self._sent or self._send_without_update()
        table = sent.read()
        if not self.stopwatch.on_device:
            self.stopwatch.split()
        step = StepRecord(number, planned, *self.stopwatch.lap(), table)
        metrics: dict[str, float] = {}
        progress_bar: dict[str, float] = {}
        for instrument in self._instruments:
            metrics |= instrument.read(step)
            progress_bar |= instrument.progress_bar
        self._in_step, self._values, self._sent = False, None, None
        log(metrics, progress_bar)
        if self._guard:
            self._guard.raise_fault()

    def epoch_ends(self, batches: int, planned: float) -> None:
        if self._guard:
            self._guard.epoch_ends(batches, planned)

    def evaluation_advances(self) -> None:
        if self._guard:
            self._guard.heartbeat()

    def explain(self, error: BaseException | None) -> str | None:
        """Adds what filled the memory to an out-of-memory error's message, and returns it."""
        if error is None or not self._memory or not out_of_memory.is_unexplained(error):
            return None
        text = self._memory.explain(self.stopwatch.evaluating)
        error.args = (f"{error}\n\n{text}",)
        return text

    def stop(self, finished: bool) -> None:
        try:
            if finished and self._guard:
                self._guard.fit_ends()
        finally:
            self.patches.undo()
            for instrument in self._instruments:
                instrument.stop()

    def _step_optimizer(
        self, optimizer: Optimizer, step: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        def then_gate(closure: Callable[..., object]) -> Callable[..., object]:
            def gated(*args: object, **kwargs: object) -> object:
                result = closure(*args, **kwargs)
                self.before_update(optimizer)
                return result

            return gated

        try:
            if kwargs.get("closure") is not None:
                kwargs["closure"] = then_gate(kwargs["closure"])
            elif args and callable(args[0]):
                args = (then_gate(args[0]), *args[1:])
            else:
                self.before_update(optimizer)
            return step(*args, **kwargs)
        except BaseException as error:
            if self._on_error:
                self._on_error(error)
            raise
        finally:
            self.after_update()

    def after_update(self) -> None:
        if self._guard:
            self._guard.disarm()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._in_step:  # Such as a step by SWA or a tuner, outside any batch.
            return
        self.gradients_ready()
        if self._guard:
            self._guard.gate_update(optimizer, self._send, self._keeps_gradients)
        else:
            self._send()

    def _send_without_update(self) -> GatheredValues:
        """Sends the values of a step whose update a GradScaler skipped."""
        self.gradients_ready()
        if not self._guard:
            return self._send()
        for optimizer in self._fit.optimizers():
            self._guard.measure(optimizer)
        return self._send(self._guard.checksum())

    def _send(self, checksum: Tensor | None = None) -> GatheredValues:
        values = self.gradients_ready()
        if checksum is not None:
            values.set("checksum", checksum)
        if self.stopwatch.on_device:
            self.stopwatch.split()
        self._sent = values.gather()
        return self._sent

    @torch.no_grad()
    def _count_batches(self) -> None:
        for tensors in self._uncounted:
            self._counter.add(tensors)
            if self._guard:
                self._guard.evidence.add_inputs(tensors)
        self._uncounted = []


def _only(kind: type[_Kind], instruments: Sequence[Instrument]) -> _Kind | None:
    found = [instrument for instrument in instruments if isinstance(instrument, kind)]
    if len(found) > 1:
        raise ValueError(f"The trainer has {len(found)} {kind.__name__.lower()} callbacks. Keep one.")
    return found[0] if found else None
