"""Fuse the loss of a HuggingFaceModel that works it out from logits, as llm-foundry's MPT does."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..rewrite.head import predicts_next_token
from ..rewrite.model import FusedModel
from ..rewrite.patch import patch_of
from ..rewrite.probe import sandbox
from ._metrics import is_labelled


def serve(model: Any, device: torch.device) -> None:
    """If its `loss` is the usual next-token one, have the inner model compute that, where FSDP can follow."""

    def their_loss(logits: torch.Tensor, labels: torch.Tensor, **_: Any) -> torch.Tensor:
        # On the device, where flash-attn's cross-entropy runs.
        outputs = CausalLMOutputWithPast(logits=logits.to(device))
        return type(model).loss(model, outputs, {"labels": labels.to(device)}).cpu()

    with sandbox():
        is_usual = predicts_next_token(their_loss)
    if is_usual:
        model.__dict__.update(forward=partial(_forward, model), loss=partial(_loss, model))


def _forward(model: Any, batch: Any) -> Any:
    inner = getattr(model.model, "_fsdp_wrapped_module", model.model)
    fused = getattr(patch_of(inner), "rewrite", None)
    if not (isinstance(fused, FusedModel) and is_labelled(batch)):
        return type(model).forward(model, batch)
    fused.targets_to_score = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    try:
        return type(model).forward(model, batch)
    finally:
        fused.targets_to_score = None


def _loss(model: Any, outputs: Any, batch: Any) -> Any:
    return outputs["liger_loss"] if "liger_loss" in outputs else type(model).loss(model, outputs, batch)
