"""Defines the `Liger` callback for transformers' Trainer."""

import sys
from typing import Any

import torch.nn.functional as F
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .. import distributed
from .._compat.modules import hooks_of
from ..optim._in_backward import refuse_settings
from ..rewrite.core.calls import Arguments
from ..rewrite.core.patch import rewrite_of
from ..rewrite.runtime.backbone import FusedBackbone
from ..rewrite.runtime.model import FusedModel
from ..rewrite.trainers import LigerBase, TrainerRewrite


def lay_out_for_trl(model: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> None:
    """TRL's trainers call the layers themselves, past the model's forward, and chunk their own loss."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    fused = rewrite_of(base)
    if args or not (kwargs.get("fused_lm_head") and isinstance(fused, FusedModel)):
        return
    fused.stats.loss_is_the_trainers = True
    backbone = rewrite_of(base.get_submodule(fused.backbone_path)) if fused.backbone_path else None
    # Prompt learning adds tokens after this hook.
    adds_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    if isinstance(backbone, FusedBackbone) and not adds_tokens:
        targets = kwargs.get("shift_labels")
        targets = F.pad(kwargs["labels"][:, 1:], (0, 1), value=-100) if targets is None else targets
        backbone.announced = fused.read_call(base, Arguments(kwargs), targets)


lay_out_for_trl.__module__ = "liger_lightning.hf"  # A pickle of a model with this hook names it there.


class Liger(LigerBase, TrainerCallback):
    """Rewrites the Trainer's model onto fused kernels.

    Takes the keywords of `liger_lightning.Options`. `report` says what was fused, once the Trainer exists.
    """

    def _start(self, args: TrainingArguments, state: TrainerState, model: nn.Module) -> TrainerRewrite:
        if "trl" in sys.modules and not any(lay_out_for_trl in hooks.values() for hooks in hooks_of(model)):
            model.register_forward_pre_hook(lay_out_for_trl, with_kwargs=True)
        return self._rewrite_for(model, args.device, state.is_world_process_zero)

    def on_init_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module,
        **_: object,
    ) -> None:
        # Later, accelerate wraps the forward for mixed precision, and `evaluate` has no hook before it runs.
        self._start(args, state, model)

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module,
        optimizer: object = None,
        **_: object,
    ) -> None:
        refuse_settings(
            [getattr(optimizer, "optimizer", optimizer)],  # accelerate has wrapped it.
            accumulates="gradient_accumulation_steps" if args.gradient_accumulation_steps > 1 else None,
            clips="max_grad_norm in TrainingArguments" if args.max_grad_norm else None,
            scales="fp16=True" if args.fp16 else None,
        )
        distributed.refuse_uneven_images(model, args.device)
        self._start(args, state, model)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        assert self._applied is not None
        self._applied.after_step(state.is_world_process_zero)
