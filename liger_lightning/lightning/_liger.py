"""Defines the `Liger` callback for Lightning."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING

from .. import distributed
from .._compat.lightning import ddp_options
from ..optim._in_backward import refuse_settings
from ..rewrite.trainers import LigerBase
from ._namespace import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

_USERS_CHOICE = {"find_unused_parameters", "static_graph"}


def _configure_ddp(strategy: DDPStrategy, options: dict[str, object]) -> None:
    """DDP fails on a trained tower that a step leaves out, unless it is told to look for such weights."""
    del strategy.configure_ddp
    if distributed.should_find_unused(strategy.lightning_module):
        options["find_unused_parameters"] = True
    strategy.configure_ddp()


class Liger(LigerBase, Callback):
    """Rewrites the Hugging Face models in a LightningModule onto fused kernels.

    Takes the keywords of `liger_lightning.Options`. `report` says what was fused, once a run has started.
    """

    def _start(self, trainer: Trainer, module: LightningModule) -> None:
        """No hook lies between `configure_model` and the strategy's wrap, so this meets a wrapped model."""
        distributed.refuse_uneven_images(module, trainer.strategy.root_device)
        self._rewrite_for(module, trainer.strategy.root_device, trainer.is_global_zero)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        options = ddp_options(strategy)
        if stage == "fit" and options is not None and not options.keys() & _USERS_CHOICE:
            # The model may not exist until just before the strategy calls this.
            strategy.configure_ddp = partial(_configure_ddp, strategy, options)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._applied is not None
        refuse_settings(
            trainer.optimizers,
            accumulates="accumulate_grad_batches" if trainer.accumulate_grad_batches > 1 else None,
            clips="gradient_clip_val" if trainer.gradient_clip_val else None,
            scales="precision='16-mixed'" if getattr(trainer.precision_plugin, "scaler", None) else None,
        )
        if trainer.is_global_zero and self._applied.trains_in_eval_mode():
            warnings.warn(
                "liger_lightning: a model is being trained in eval mode, as from_pretrained leaves it, and "
                "Lightning does not change that. It is fused all the same, but its dropout and gradient "
                "checkpointing are off. Call .train() on it.",
                stacklevel=2,
            )

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        assert self._applied is not None
        self._applied.after_step(trainer.is_global_zero)
