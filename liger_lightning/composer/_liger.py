"""Defines the `Liger` algorithm for Composer."""

from dataclasses import asdict, replace
from typing import Any

import torch
from composer.core import Algorithm, Event, Precision, State
from composer.loggers import Logger
from composer.models import ComposerModel, HuggingFaceModel
from composer.utils import dist

from .. import distributed
from .._compat.wrappers import uncompiled
from ..optim._in_backward import refuse_settings
from ..rewrite.core.options import Options, takes_options
from ..rewrite.trainers import LigerBase, TrainerRewrite
from . import _metrics, _microbatches, _own_loss, _sharding

_STATE_FORMAT = 1


def _refuse_for_optimizer(state: State) -> None:
    rows, size = getattr(state.train_dataloader, "batch_size", None), state.device_train_microbatch_size
    splits = state.auto_microbatching or (rows and size and size < rows)
    algorithms = {type(algorithm).__name__ for algorithm in state.algorithms}
    refuse_settings(
        state.optimizers,
        accumulates="device_train_microbatch_size" if splits else None,
        clips="GradientClipping" if "GradientClipping" in algorithms else None,
        scales="precision='amp_fp16'" if state.precision == Precision.AMP_FP16 else None,
    )


class Liger(LigerBase, Algorithm):
    """Rewrites the Hugging Face models in a ComposerModel onto fused kernels.

    Takes the keywords of `liger_lightning.Options`. `report` says what was fused, once the Trainer exists.
    """

    @takes_options
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._finds_unused = False
        # Composer asks for it on every event that matches.
        changed = asdict(self._options).items() - asdict(Options()).items()
        self._repr = f"Liger({', '.join(f'{name}={value!r}' for name, value in sorted(changed))})"

    def __repr__(self) -> str:
        return self._repr

    @property
    def find_unused_parameters(self) -> bool:
        """It says whether DDP must look for unused weights. Composer reads it after INIT."""
        return self._finds_unused

    def state_dict(self) -> dict[str, int]:
        """The rewrite leaves no mark on the weights, so there is nothing to restore."""
        return {"format_version": _STATE_FORMAT}

    def match(self, event: Event, state: State) -> bool:
        if event == Event.BATCH_END:
            return self._applied is not None and not self._applied.checked
        if event in (Event.BEFORE_FORWARD, Event.FIT_END):
            return bool(state.auto_microbatching)
        return event in (Event.INIT, Event.FIT_START, Event.EVAL_STANDALONE_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event in (Event.BEFORE_FORWARD, Event.FIT_END):
            assert self._applied is not None
            # A smaller microbatch costs less time than recomputation.
            can_split = event == Event.BEFORE_FORWARD and (state.device_train_microbatch_size or 0) > 1
            self._applied.stats.trainer_can_split = can_split
            return
        is_rank_zero = dist.get_global_rank() == 0
        if event == Event.BATCH_END:
            assert self._applied is not None
            self._applied.after_step(is_rank_zero)
            return
        if event == Event.INIT:
            _sharding.prepare(state)
            self._finds_unused = state.fsdp_config is None and distributed.should_find_unused(state.model)
        if event == Event.FIT_START:
            _microbatches.refuse_unequal_counts(state)
            _refuse_for_optimizer(state)
            _sharding.after_wrapping(state)
        # A later algorithm may have swapped modules since INIT.
        model = uncompiled(state.model)
        model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
        if event == Event.INIT or self._applied is None or not self._applied.holds(model):
            self._applied = self._rewrite(model, state)
        if event != Event.INIT and is_rank_zero:
            self._applied.announce()

    def _rewrite(self, model: ComposerModel, state: State) -> TrainerRewrite:
        options = self._options
        fuses_loss = options.loss and not options.keep_logits
        in_training, in_evaluation = (
            _metrics.needing_logits(model, train) if fuses_loss else [] for train in (True, False)
        )
        if in_training:
            if options.strict:
                raise RuntimeError(
                    f"strict=True, but {', '.join(in_training)} needs full logits. Make it an eval metric."
                )
            options = replace(options, keep_logits=True)
        device = torch.device("cuda" if state.device.name == "gpu" else "cpu")
        applied = TrainerRewrite(model, options, device, self._reword)
        for names, when in ((in_training, "training"), (in_evaluation, "evaluation")):
            applied.report.notes += [f"{name} needs real logits, so {when} builds them." for name in names]
        if isinstance(model, HuggingFaceModel):
            if "loss" in applied.report.fused:
                _own_loss.install(model, device)
            _metrics.install(model, fused_evaluation="loss" in applied.report.fused and not in_evaluation)
            if applied.isolates_examples:
                # The wrapper drops what the forward does not name, and MPT's does not name this.
                model.model_forward_args = {*model.model_forward_args, "position_ids"}
        return applied
