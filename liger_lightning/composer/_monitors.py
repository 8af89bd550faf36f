"""Adapts the monitors to be Composer callbacks."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping

from composer import Callback, Event, Logger, State, TimeUnit
from composer.loggers import ProgressBarLogger
from composer.utils import ensure_tuple

from .._compat.composer import device_of, syncs_every_step
from ..monitor.callbacks import GuardBase, MemoryBase, Monitor, ThroughputBase
from ..monitor.instrument import FitInfo
from ..monitor.observer import Observer
from ..rewrite.trainers import spared_work


class _Hooks(Monitor, Callback):
    """It tells the observer of Composer's events."""

    _between_batches = False

    def fit_start(self, state: State, logger: Logger) -> None:
        if not (instruments := self._instruments_to_run(state.callbacks)):
            return
        fit = FitInfo(
            model=state.model.module if state.is_model_ddp else state.model,
            device=device_of(state),
            optimizers=lambda: state.optimizers,
            steps_done=int(state.timestamp.batch),
            spared_work=spared_work(state.model),
            scaler=state.scaler if state.precision.value == "amp_fp16" else None,
            ranks_per_batch=state.tp_config.tensor_parallel_degree
            if state.tp_config
            else self._ranks_per_batch,
            syncs_every_step=syncs_every_step(state),
            hides_other_ranks=True,
            smaller_batch="lower device_train_microbatch_size",
            shard="shard over more cards with FSDP",
        )
        # With an `auto` microbatch, Composer catches out-of-memory errors and tries again.
        on_error = None if state.auto_microbatching else self._fail
        observer = self._observer = Observer(instruments, fit, on_error=on_error)
        # Algorithms run before callbacks, so no hook of ours comes between the last backward and clipping.
        for algorithm in state.algorithms:
            if type(algorithm).__name__ == "GradientClipping":
                observer.patches.wrap(algorithm, "apply", functools.partial(_clip, observer))
        observer.stopwatch.open_gap(left_out=True)

    def epoch_start(self, state: State, logger: Logger) -> None:
        self.before_dataloader(state, logger)

    def before_dataloader(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._between_batches = False
            self._observer.stopwatch.fetch_starts()

    def after_dataloader(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.stopwatch.fetch_ends()
            self._observer.step_starts()
            self._is_retry = False

    def before_train_batch(self, state: State, logger: Logger) -> None:
        if self._observer:
            if self._is_retry:
                self._observer.step_starts()
            self._is_retry = True

    def before_forward(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.batch_starts(state.batch)

    def before_backward(self, state: State, logger: Logger) -> None:
        if self._observer:
            terms = state.loss
            if not isinstance(terms, Mapping):
                losses = ensure_tuple(terms)
                terms = {f"loss{i}" if len(losses) > 1 else "total": loss for i, loss in enumerate(losses)}
            terms = {name: term.detach().mean() for name, term in terms.items()}
            total = terms["total"] if "total" in terms else functools.reduce(operator.add, terms.values())
            self._observer.backward_starts(total)
            self._observer.add_loss_terms(terms)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.gradients_ready()

    def batch_end(self, state: State, logger: Logger) -> None:
        if observer := self._observer:
            try:
                observer.step_ends(
                    int(state.timestamp.batch), _planned(state), functools.partial(_log, logger)
                )
            except BaseException as error:
                self._fail(error)
                raise
            self._between_batches = True
            observer.stopwatch.open_gap()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.stopwatch.close_gap()
            self._observer.stopwatch.open_gap(left_out=True)

    def epoch_end(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.stopwatch.open_gap(left_out=True)
            if state.dataloader_len is not None:
                self._observer.epoch_ends(
                    int(state.previous_timestamp.batch_in_epoch), int(state.dataloader_len)
                )

    def eval_start(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.stopwatch.evaluation_starts()

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.evaluation_advances()

    def eval_end(self, state: State, logger: Logger) -> None:
        if self._observer:
            self._observer.stopwatch.evaluation_ends()

    def fit_end(self, state: State, logger: Logger) -> None:
        self._stop(finished=True)

    def close(self, state: State, logger: Logger) -> None:
        # An error outside `optimizer.step` (in evaluation, or under fp16) reaches no callback before this.
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if self._observer and (text := self._observer.explain(error)):
            print(self._reword(text), file=sys.stderr)
        self._stop(finished=False)

    def state_dict(self) -> dict[str, float]:
        # A saver that comes before us in the list has run by the time that we hear of BATCH_CHECKPOINT.
        if self._observer and self._between_batches:
            self._observer.stopwatch.open_gap(left_out=True)
        return super().state_dict()

    def _fail(self, error: BaseException) -> None:
        if self._observer:
            self._observer.explain(error)
        self._stop(finished=False)


def _clip(
    observer: Observer, apply: Callable[..., int | None], event: Event, state: State, logger: Logger
) -> int | None:
    if event == Event.AFTER_TRAIN_BATCH:
        for optimizer in state.optimizers:
            observer.clipping_starts(optimizer)
    return apply(event, state, logger)


def _planned(state: State) -> float | None:
    """Returns how many optimizer steps the fit will take, if that is known."""
    if state.max_duration.unit == TimeUnit.EPOCH:
        if state.dataloader_len is None:
            return None
        epochs_left = state.max_duration.value - int(state.timestamp.epoch)
        epoch_began_at = int(state.timestamp.batch) - int(state.timestamp.batch_in_epoch)
        return epoch_began_at + epochs_left * int(state.dataloader_len)
    done = float(state.get_elapsed_duration())
    return int(state.timestamp.batch) / done if done else None


def _log(logger: Logger, metrics: dict[str, float], progress_bar: dict[str, float]) -> None:
    logger.log_metrics(metrics)
    for destination in logger.destinations:
        # `log_to_pbar` would drop every name that is not a loss's.
        if isinstance(destination, ProgressBarLogger) and (bar := destination.train_pbar):
            bar.metrics.update({name: f"{value:g}" for name, value in progress_bar.items()})
            bar.pbar.set_postfix(bar.metrics, refresh=False)


class ThroughputMonitor(ThroughputBase, _Hooks):
    """Logs step time, samples and tokens a second, FLOPs utilisation and time left."""


class MemoryMonitor(MemoryBase, _Hooks):
    """Logs memory and what holds it, and explains an out-of-memory error."""


class TrainingGuard(GuardBase, _Hooks):
    """Keeps non-finite steps from the weights, and warns when learning cannot be happening."""
