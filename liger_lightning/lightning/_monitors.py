"""Adapts the monitors to be Lightning callbacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .._compat.lightning import loggers_step, plain_optimizer, publish_metrics
from ..monitor.callbacks import GuardBase, MemoryBase, Monitor, ThroughputBase
from ..monitor.instrument import FitInfo
from ..monitor.observer import Observer
from ..rewrite.trainers import spared_work
from ._namespace import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class _Hooks(Monitor, Callback):
    """It tells the observer of Lightning's events."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (instruments := self._instruments_to_run(trainer.callbacks)):
            return
        replicas = (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        if self._scaler is not None and not self._scaler.is_enabled():
            self._scaler = None
        fit = FitInfo(
            model=pl_module,
            device=trainer.strategy.root_device,
            optimizers=lambda: trainer.optimizers,
            steps_done=trainer.global_step,
            spared_work=spared_work(pl_module),
            scaler=self._scaler,
            ranks_per_batch=self._ranks_per_batch * (trainer.world_size // replicas if replicas else 1),
            syncs_every_step=False,
            hides_other_ranks=False,
            smaller_batch="lower the loader's batch_size and raise accumulate_grad_batches",
            shard='shard over more cards with strategy="fsdp"',
            logged=lambda: trainer.callback_metrics,
        )
        # Under manual optimization, the user's code may clear gradients straight after the update.
        observer = self._observer = Observer(
            instruments, fit, keeps_gradients=pl_module.automatic_optimization
        )
        self._global_step, self._batches, self._in_batch = trainer.global_step, 0, False
        # Only the profiler hears when a fetch starts, and of every kind of save.
        observer.patches.wrap(trainer.profiler, "start", functools.partial(self._action_starts, observer))
        observer.patches.wrap(trainer.profiler, "stop", functools.partial(self._action_ends, observer))
        observer.patches.wrap(trainer.precision_plugin, "clip_gradients", functools.partial(_clip, observer))
        observer.stopwatch.open_gap(left_out=True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._observer:
            self._batches = 0
            self._observer.stopwatch.fetch_starts()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._observer:
            self._in_batch = True
            self._observer.stopwatch.fetch_ends()
            self._observer.batch_starts(batch)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._observer:
            # Lightning has already scaled it for fp16 and divided it for accumulation.
            loss = loss.detach().float() * trainer.accumulate_grad_batches
            if self._scaler is not None:
                loss = loss / self._scaler.scale(torch.ones_like(loss))
            self._observer.backward_starts(loss)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if not self._observer:
            return
        self._batches, self._in_batch = batch_idx + 1, False
        self._observer.add_loss_terms(outputs)
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._observer.step_ends(trainer.global_step, _planned(trainer), functools.partial(_log, trainer))
        self._observer.stopwatch.open_gap()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._observer:
            self._in_batch = False
            self._observer.stopwatch.open_gap()
            if self._batches and not trainer.should_stop and trainer.global_step != trainer.max_steps:
                self._observer.epoch_ends(self._batches, trainer.num_training_batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._observer:
            self._observer.stopwatch.evaluation_starts()

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        if self._observer:
            self._observer.evaluation_advances()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._observer:
            self._observer.stopwatch.evaluation_ends()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop(finished=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._observer:
            self._observer.explain(exception)
        self._stop(finished=False)

    def _action_starts(self, observer: Observer, start: Callable[[str], None], action_name: str) -> None:
        if action_name == "save_checkpoint":
            observer.stopwatch.pause()
        elif action_name.endswith("train_dataloader_next") and not self._in_batch:
            observer.stopwatch.fetch_starts()
        start(action_name)

    def _action_ends(self, observer: Observer, stop: Callable[[str], None], action_name: str) -> None:
        stop(action_name)
        if action_name == "save_checkpoint":
            observer.stopwatch.unpause()


def _clip(
    observer: Observer,
    clip: Callable[..., None],
    optimizer: torch.optim.Optimizer,
    clip_val: float = 0.0,
    *args: object,
    **kwargs: object,
) -> None:
    if clip_val > 0:
        observer.clipping_starts(plain_optimizer(optimizer))
    clip(optimizer, clip_val, *args, **kwargs)


def _planned(trainer: Trainer) -> float | None:
    """Returns how many optimizer steps the fit will take, if that is known."""
    planned = trainer.estimated_stepping_batches
    if not trainer.lightning_module.automatic_optimization and planned != trainer.max_steps:
        # Lightning plans batches there, but counts each optimizer's steps.
        planned *= trainer.global_step / (trainer.fit_loop.total_batch_idx + 1)
    return planned if 0 < planned < math.inf else None


def _log(trainer: Trainer, metrics: dict[str, float], progress_bar: dict[str, float]) -> None:
    """Logs as LearningRateMonitor does. `LightningModule.log` would copy each number to the GPU and back."""
    values = torch.tensor(list(metrics.values()), dtype=torch.float64, device="cpu").unbind()
    if publish_metrics(trainer, dict(zip(metrics, values, strict=True)), progress_bar):
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=loggers_step(trainer))


class ThroughputMonitor(ThroughputBase, _Hooks):
    """Logs step time, samples and tokens a second, FLOPs utilisation and time left."""


class MemoryMonitor(MemoryBase, _Hooks):
    """Logs memory and what holds it, and explains an out-of-memory error."""


class TrainingGuard(GuardBase, _Hooks):
    """Keeps non-finite steps from the weights, and warns when learning cannot be happening."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and any(
            base.__name__ == "DeepSpeedStrategy" for base in type(trainer.strategy).__mro__
        ):
            raise ValueError(
                "TrainingGuard cannot see gradients under DeepSpeed. Remove it, or use DDP or FSDP."
            )
