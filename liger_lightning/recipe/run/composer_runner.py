"""Drives a training run under Composer."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, SupportsFloat

import composer
import torch
from composer import Algorithm, Callback, DataSpec, Evaluator, Event, Logger, State, Timestamp
from composer.loggers import LoggerDestination

from ... import composer as adapter
from ... import distributed
from ..._compat.composer import NonBlockingTrainer, drop_exit_hook, non_blocking_device
from ..._compat.host_copies import send_batch
from ...distributed.streaming import leave_out_of_ddp
from ..data.feed import Batch, split_batch
from ..ranks import Ranks
from .loader import RunLoader, training_batch
from .training_run import TrainingRun

# Composer's own counters, which restart on a resume, and what the run records by other names.
_NOT_RECORDED = re.compile(r"time/(epoch|batch|sample|token)|trainer/|loss/train/|metrics/")
# Composer counts a microbatch again once it is on the device, so it takes its counts along.
_COUNTS = "token_counts"


class _Model(composer.ComposerModel):
    def __init__(self, run: TrainingRun) -> None:
        super().__init__()
        self.model, self._loss = run.model, run.loss
        self._is_offloaded = run.plan.placement.offloads_weights
        leave_out_of_ddp(self)

    def to(self, *args: Any, **kwargs: Any) -> "_Model":
        """Leaves an offloaded model where it is. Composer would move all of it to the card."""
        return self if self._is_offloaded else super().to(*args, **kwargs)

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": self._loss({name: x for name, x in batch.items() if name != _COUNTS}, True)}

    def loss(self, outputs: dict[str, torch.Tensor], batch: Batch) -> dict[str, torch.Tensor]:
        distributed.expect_backward(self.model, outputs["loss"])
        # Composer would add a bare tensor to a zero from the host, whose copy waits for the forward pass.
        return {"total": outputs["loss"].clone()}

    def eval_forward(
        self, batch: Batch, outputs: dict[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        return outputs or {"loss": self._loss(batch, False)}


class _Recorder(LoggerDestination):
    def __init__(self, run: TrainingRun) -> None:
        self._run = run

    def log_metrics(self, metrics: dict[str, SupportsFloat], step: int | None = None) -> None:
        self._run.step_log.note(
            {name: value for name, value in metrics.items() if not _NOT_RECORDED.match(name)}
        )


class _FindsUnused(Algorithm):
    """Makes DDP look for unused parameters. Composer takes that setting from algorithms alone."""

    find_unused_parameters = True

    def match(self, event: Event, state: State) -> bool:
        return False

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Does nothing, since it matches no event."""


class _Accumulation(Callback):
    """Leaves out the sums that the sharding plan lets wait. Composer does that under its own DDP alone."""

    def __init__(self, model: torch.nn.Module, microbatches: int) -> None:
        self._model, self._microbatches = model, microbatches
        self._done, self._stack = 0, ExitStack()

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._done = 0

    def before_forward(self, state: State, logger: Logger) -> None:
        self._done += 1
        self._stack.enter_context(distributed.accumulating(self._model, self._done < self._microbatches))

    def after_backward(self, state: State, logger: Logger) -> None:
        self._stack.close()


class _Driver(Callback):
    def __init__(self, run: TrainingRun, batches: RunLoader) -> None:
        self._run, self._batches = run, batches

    def fit_start(self, state: State, logger: Logger) -> None:
        self._run.start(state.scaler if self._run.plan.recipe.precision == "amp_fp16" else None)

    def batch_start(self, state: State, logger: Logger) -> None:
        self._run.begin_step()
        if self._run.sampled:  # The loader gave prompts.
            state.batch = self._run.sampled.batch()

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._run.seed_step()

    def after_train_batch(self, state: State, logger: Logger) -> None:
        # The GPU is still in backward. Later, only the update is left to keep it busy.
        self._batches.prepare_next()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._run.measure_step()

    def eval_end(self, state: State, logger: Logger) -> None:
        self._run.end_evaluation()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._run.finish_step()
        if self._run.ends_early:
            state.stop_training()


def _tokens(batch: dict[str, Any]) -> dict[str, int]:
    return batch.get(_COUNTS) or {
        "total": int(batch["attention_mask"].sum()),
        "loss_generating": int(batch["supervised"].sum()),
    }


def _data_spec(
    batches: RunLoader, ranks: Ranks, split: Callable[[Batch, int], list[Batch]] = split_batch
) -> DataSpec:
    if ranks.rank % ranks.per_row == 0:
        return DataSpec(batches, split_batch=split, get_num_tokens_in_batch=_tokens)
    # Composer's clock sums over all ranks, and the first of those that share these rows has counted them.
    return DataSpec(
        batches,
        split_batch=split,
        get_num_samples_in_batch=lambda _: 0,
        get_num_tokens_in_batch=lambda batch: _tokens(batch) | {"total": 0},
    )


def fit(run: TrainingRun) -> None:
    plan, recipe, done = run.plan, run.plan.recipe, run.step
    algorithms: list[Algorithm] = []
    if plan.liger is not None:
        algorithms.append(run.rewrite(adapter))
    elif distributed.should_find_unused(run.model):
        algorithms.append(_FindsUnused())
    batches = RunLoader(
        lambda index: training_batch(plan.train, plan.batching.own_step_rows(done + index + 1)),
        plan.schedule.steps - done,
    )
    callbacks = [*run.monitors(adapter), _Driver(run, batches)]
    if distributed.applied_to(run.model):
        callbacks.append(_Accumulation(run.model, plan.batching.microbatches))
    evaluator = None
    if held_out := run.evaluation.batches():
        evaluator = Evaluator(
            label="eval",
            dataloader=_data_spec(held_out, plan.ranks),
            device_eval_microbatch_size=plan.batching.eval_microbatch,
        )

    def split(batch: Batch, size: int) -> list[dict[str, Any]]:
        """Returns the microbatches. Under sharding, a rank whose rows have run out gets some of weight 0."""
        parts = split_batch(batch, size)
        parts += [
            run.sampled.batch(size=0) if run.sampled else training_batch(plan.train, [])
            for _ in range(len(parts), plan.batching.microbatches)
            if plan.placement.is_sharded
        ]
        return [{**send_batch(part, plan.ranks.device), _COUNTS: _tokens(part)} for part in parts]

    trainer = NonBlockingTrainer(
        model=_Model(run),
        optimizers=run.optimizer,
        train_dataloader=_data_spec(batches, plan.ranks, split),
        max_duration=f"{plan.schedule.steps}ba",
        device_train_microbatch_size=plan.batching.microbatch,
        accumulate_train_batch_on_tokens=True,
        eval_dataloader=evaluator,
        eval_interval=(lambda _, event: event == Event.BATCH_END and run.evaluation.is_due(run.step))
        if evaluator
        else 1,
        algorithms=algorithms,
        # Whatever DDP looks for, it sums once a step: ranks may have unequal numbers of microbatches.
        ddp_sync_strategy="single_auto_sync",
        callbacks=callbacks,
        loggers=_Recorder(run),
        progress_bar=False,
        run_name=str(recipe.run_name),
        device=non_blocking_device(plan.ranks.device),
        precision=recipe.base_precision,
        seed=recipe.seed % (2**32 - plan.ranks.count),  # Composer adds the rank.
        dist_timeout=recipe.dist_timeout,
    )
    try:
        trainer.state.timestamp = Timestamp(batch=done)
        if run.starts_with_evaluation:
            trainer.eval()
            run.catch_up()
        if not run.is_finished:
            trainer.fit()
    finally:
        trainer.engine.close()  # After an error, `trainer.close` would wait for ranks that never come.
        drop_exit_hook(trainer)
