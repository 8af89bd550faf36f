"""Adapts the monitors to be callbacks of transformers' Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._compat.hf_trainer import calling_trainer
from ..monitor.callbacks import GuardBase, MemoryBase, Monitor, ThroughputBase
from ..monitor.instrument import FitInfo
from ..monitor.observer import Observer
from ..rewrite.trainers import spared_work

_T = TypeVar("_T")


class _Hooks(Monitor, TrainerCallback):
    """It tells the observer of the Trainer's events, and wraps the methods that have none."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        trainer = calling_trainer()
        if (stored := state.stateful_callbacks.get(self._state_key)) is not None:
            self.load_state_dict(stored)
        if isinstance(self, GuardBase) and trainer.is_deepspeed_enabled:
            raise ValueError(
                "TrainingGuard cannot see gradients under DeepSpeed. Remove it, or use DDP or FSDP."
            )
        monitors = [
            callback for callback in trainer.callback_handler.callbacks if isinstance(callback, _Hooks)
        ]
        self._stop(finished=False)
        # The last starts them all, since by then each has its state back.
        if monitors[-1] is not self:
            return
        self._monitors, self._metrics = monitors, dict[str, float]()
        self._scaler = trainer.accelerator.scaler
        # The optimizer inside accelerate's.
        self._optimizer: Any = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        fit = FitInfo(
            model=trainer.model,
            device=args.device,
            optimizers=lambda: [self._optimizer],
            steps_done=state.global_step,
            spared_work=spared_work(trainer.model),
            scaler=self._scaler,
            ranks_per_batch=1,
            syncs_every_step=args.logging_nan_inf_filter,
            hides_other_ranks=False,
            smaller_batch="lower per_device_train_batch_size and raise gradient_accumulation_steps",
            shard="shard over more cards with TrainingArguments(fsdp=...)",
        )
        instruments = [monitor._instrument for monitor in monitors]
        observer = self._observer = Observer(instruments, fit, keeps_gradients=False, wraps_step=False)
        for target, name, wrapper in (
            (trainer, "get_batch_samples", self._fetch),
            (trainer, "training_step", self._train),
            (trainer.accelerator, "backward", self._backward),
            (trainer.accelerator, "clip_grad_norm_", self._clip),
            (trainer, "evaluate", self._evaluate),
            (trainer, "log", self._log),
        ):
            observer.patches.wrap(target, name, partial(wrapper, observer))
        observer.stopwatch.open_gap(left_out=True)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._observer and self._scaler is None:
            self._observer.before_update(self._optimizer)
        elif self._observer:  # The scaler skips a bad update itself, and needs the gradients to see it.
            self._observer.clipping_starts(self._optimizer)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._observer:
            self._observer.after_update()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if observer := self._observer:
            self._guarded(observer.step_ends, state.global_step, state.max_steps, self._keep)
            for monitor in self._monitors:  # The Trainer stores these with each checkpoint.
                state.stateful_callbacks[monitor._state_key] = monitor.state_dict()
            observer.stopwatch.open_gap(left_out=control.should_save)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._observer:
            self._observer.stopwatch.open_gap(left_out=True)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if self._observer:
            self._observer.evaluation_advances()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._stop(finished=True)

    @property
    def _state_key(self) -> str:
        return f"liger_lightning.{type(self).__name__}"

    def _stop(self, finished: bool) -> None:
        self._optimizer = None
        super()._stop(finished)

    def _guarded(self, action: Callable[..., _T], *args: object, **kwargs: object) -> _T:
        """Calls `action`, and explains its error and stops if it fails. The Trainer has no such event."""
        try:
            return action(*args, **kwargs)
        except BaseException as error:
            if self._observer:
                self._observer.explain(error)
            self._stop(finished=False)
            raise

    def _fetch(
        self,
        observer: Observer,
        fetch: Callable[..., tuple[list[object], object]],
        *args: object,
        **kwargs: object,
    ) -> tuple[object, ...]:
        observer.stopwatch.fetch_starts()
        batches, *rest = self._guarded(fetch, *args, **kwargs)
        observer.stopwatch.fetch_ends()
        self._microbatches = len(batches)
        return batches, *rest

    def _train(
        self,
        observer: Observer,
        step: Callable[..., Tensor],
        model: nn.Module,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        observer.batch_starts(inputs)
        return self._guarded(step, model, inputs, *args, **kwargs)

    def _backward(
        self, observer: Observer, backward: Callable[..., None], loss: Tensor, **kwargs: object
    ) -> None:
        observer.backward_starts(loss.detach() * self._microbatches)  # The Trainer's add up to the step's.
        backward(loss, **kwargs)

    def _clip(self, observer: Observer, clip: Callable[..., _T], *args: object, **kwargs: object) -> _T:
        observer.clipping_starts(self._optimizer)
        return clip(*args, **kwargs)

    def _evaluate(
        self, observer: Observer, evaluate: Callable[..., _T], *args: object, **kwargs: object
    ) -> _T:
        observer.stopwatch.evaluation_starts()
        result = self._guarded(evaluate, *args, **kwargs)
        observer.stopwatch.evaluation_ends()
        return result

    def _keep(self, metrics: dict[str, float], progress_bar: dict[str, float]) -> None:
        self._metrics = metrics

    def _log(
        self,
        observer: Observer,
        log: Callable[..., None],
        logs: dict[str, float],
        *args: object,
        **kwargs: object,
    ) -> None:
        """Adds the metrics to the training loss's entry, at the Trainer's `logging_steps`."""
        if "loss" in logs:
            logs.update(self._metrics)
        log(logs, *args, **kwargs)


class ThroughputMonitor(ThroughputBase, _Hooks):
    """Logs step time, samples and tokens a second, FLOPs utilisation and time left."""


class MemoryMonitor(MemoryBase, _Hooks):
    """Logs memory and what holds it, and explains an out-of-memory error."""


class TrainingGuard(GuardBase, _Hooks):
    """Keeps non-finite steps from the weights, and warns when learning cannot be happening."""
