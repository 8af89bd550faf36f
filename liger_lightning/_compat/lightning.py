"""Uses Lightning's private names, in either of its namespaces."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def set_steps_done(trainer: Trainer, steps: int) -> None:
    """Sets `global_step` and the loggers' step, which have no setters."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
    loop._batches_that_stepped = steps


def loggers_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def publish_metrics(
    trainer: Trainer, metrics: Mapping[str, Tensor], progress_bar: Mapping[str, float]
) -> bool:
    """Shows them to callbacks and to the bar. Returns whether the loggers are due."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(metrics)
    connector._progress_bar_metrics.update(progress_bar)
    if connector.should_update_logs:
        connector._logged_metrics.update(metrics)
    return connector.should_update_logs


def ddp_options(strategy: object) -> dict[str, object] | None:
    """Returns what a DDPStrategy will hand to DistributedDataParallel."""
    return getattr(strategy, "_ddp_kwargs", None)


def plain_optimizer(optimizer: Optimizer) -> Optimizer:
    """Returns what a LightningOptimizer wraps."""
    return getattr(optimizer, "_optimizer", optimizer)


@contextmanager
def loading_any_module(strategy_class: type) -> Iterator[None]:
    """Lets `ModelParallelStrategy` load a checkpoint into a module that has no sharded weight."""
    space = sys.modules[strategy_class.__module__]._load_checkpoint.__globals__
    before = space["_has_dtensor_modules"]
    space["_has_dtensor_modules"] = lambda value: isinstance(value, nn.Module)
    try:
        yield
    finally:
        space["_has_dtensor_modules"] = before


class WrapsModel:
    """Before FSDPStrategy in a class's bases, it gives the hook that wraps the model a public name."""

    def wrap(self, model: nn.Module) -> nn.Module:
        return super()._setup_model(model)  # type: ignore[misc]

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return self.wrap(model)
