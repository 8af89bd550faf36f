"""Drives a training run under Lightning."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, loggers
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from ... import distributed
from ... import lightning as adapter
from ..._compat.host_copies import send_batch
from ..._compat.lightning import set_steps_done
from ...distributed.streaming import leave_out_of_ddp
from ..data.feed import Batch
from .loader import RunLoader, training_batch
from .training_run import TrainingRun

_PRECISIONS = {"amp_bf16": "bf16-mixed", "amp_fp16": "16-mixed", "fp32": "32-true"}


class _Module(LightningModule):
    def __init__(self, run: TrainingRun) -> None:
        super().__init__()
        self.model, self._run = run.model, run
        leave_out_of_ddp(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._run.optimizer

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return send_batch(batch, device)

    def training_step(self, batch: Batch, index: int) -> torch.Tensor:
        run, plan = self._run, self._run.plan
        if index % plan.batching.microbatches == 0:
            run.seed_step()
        # Lightning takes the mean over all ranks' microbatches; this leaves each its share of the step.
        microbatches = plan.batching.microbatches * plan.batching.data_parallel[1]
        share = batch["supervised"].sum() * (microbatches / run.step_weight)
        return run.loss(batch, True) * share

    def validation_step(self, batch: Batch, index: int) -> None:
        self._run.loss(batch, False)

    def to(self, *args: Any, **kwargs: Any) -> "_Module":
        """Leaves an offloaded model where it is. Lightning would move all of it to the card."""
        if self._run.plan.placement.offloads_weights:
            del self.model
        super().to(*args, **kwargs)  # It also notes the device.
        self.model = self._run.model
        return self

    def cpu(self) -> "_Module":
        """Leaves the weights where they are, for the export. Lightning's teardown calls this."""
        return self


class _AlreadySharded(DDPStrategy):
    """Runs several ranks, with nothing to wrap, move or broadcast."""

    def setup(self, trainer: Trainer) -> None:
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        distributed.expect_backward(self.lightning_module.model, closure_loss)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        model = self.lightning_module.model
        return distributed.accumulating(model) if distributed.applied_to(model) else nullcontext()


class _Recorder(loggers.Logger):
    name = version = "recipe"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__()
        self._run = run

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        # The whole run is one epoch to Lightning.
        self._run.step_log.note({name: value for name, value in metrics.items() if name != "epoch"})

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """Does nothing, since the stored recipe holds them."""


class _Driver(Callback):
    def __init__(self, run: TrainingRun) -> None:
        self._run = run

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._run.start(getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Batch, index: int
    ) -> None:
        run = self._run
        if index % run.plan.batching.microbatches == 0:
            # Only now have the last step's validation and logging both ended.
            if index:
                self._finish_step(trainer)
            run.begin_step()
            trainer.limit_val_batches = 1.0 if run.evaluation.is_due(run.step) else 0
        if run.sampled:  # The loader gave prompts. Lightning passes this same mapping on.
            part, size = index % run.plan.batching.microbatches, run.plan.batching.microbatch
            batch.clear()
            batch.update(send_batch(run.sampled.batch(part * size, size), run.plan.ranks.device))

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: Batch, index: int
    ) -> None:
        if (index + 1) % self._run.plan.batching.microbatches == 0:
            self._run.measure_step()
            trainer.should_stop = self._run.ends_early

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._run.end_evaluation()
        trainer.should_stop = self._run.ends_early

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._finish_step(trainer)
        self._run.optimizer.state.clear()  # Or the teardown would copy it to the CPU.

    def _finish_step(self, trainer: Trainer) -> None:
        with trainer.profiler.profile("save_checkpoint"):  # By this name, the monitors know it for a save.
            self._run.finish_step()


def fit(run: TrainingRun) -> None:
    plan, recipe, done = run.plan, run.plan.recipe, run.step
    callbacks = [_Driver(run), *run.monitors(adapter)]
    if plan.liger is not None:
        callbacks.insert(1, run.rewrite(adapter))

    own_rows = lru_cache(maxsize=1)(plan.batching.own_step_rows)

    def microbatch(index: int) -> Batch:
        step, part = divmod(index, plan.batching.microbatches)
        rows, size = own_rows(done + step + 1), plan.batching.microbatch
        return training_batch(plan.train, rows[part * size :][:size])

    trainer = Trainer(
        accelerator=plan.ranks.device.type,
        devices=plan.ranks.local_count,
        num_nodes=plan.ranks.count // plan.ranks.local_count,
        strategy=_AlreadySharded()
        if plan.placement.is_sharded
        else DDPStrategy(find_unused_parameters=distributed.should_find_unused(run.model))
        if plan.ranks.is_grouped
        else "auto",
        # Weights first gathered in that mode could never be trained.
        inference_mode=not plan.placement.is_sharded,
        plugins=[LightningEnvironment()],  # The launcher has made the ranks, whatever cluster this is.
        precision=_PRECISIONS[recipe.base_precision],
        max_steps=plan.schedule.steps,
        accumulate_grad_batches=plan.batching.microbatches,
        val_check_interval=plan.batching.microbatches,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        callbacks=callbacks,
        logger=_Recorder(run),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=run.folder.path,
    )
    set_steps_done(trainer, done)
    module, validation = _Module(run), run.evaluation.batches()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*defined a `validation_step` but have no")
        if run.starts_with_evaluation:
            trainer.validate(module, validation, verbose=False)
            run.catch_up()
        if not run.is_finished:
            batches = RunLoader(microbatch, (plan.schedule.steps - done) * plan.batching.microbatches)
            trainer.fit(module, batches, validation)
