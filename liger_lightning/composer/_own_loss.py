"""Fuses the loss of a HuggingFaceModel that works it out from logits, as llm-foundry's MPT does."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._compat.tensors import version_of
from .._compat.wrappers import unwrapped
from ..rewrite.core.patch import patch_of
from ..rewrite.modules.head.deferral import predicts_next_token
from ..rewrite.probing.probe import sandbox
from ..rewrite.runtime.model import FusedModel
from ._metrics import is_labelled
from ._overrides import override


def install(model: HuggingFaceModel, device: torch.device) -> None:
    """If `loss` is the usual next-token one, makes the inner model compute it, where FSDP can follow."""

    def their_loss(logits: torch.Tensor, labels: torch.Tensor, **_: object) -> torch.Tensor:
        # On the device, where flash-attn's cross-entropy runs.
        outputs = CausalLMOutputWithPast(logits=logits.to(device))
        return type(model).loss(model, outputs, {"labels": labels.to(device)}).cpu()

    with sandbox():
        is_usual = predicts_next_token(their_loss)
    if is_usual:
        override(model, "forward", _forward)
        override(model, "loss", _loss)


def _logits_now(outputs: object) -> tuple[int, int] | None:
    """Returns a value that stays the same while the logits are neither replaced nor changed in place."""
    logits = getattr(outputs, "logits", None)
    return None if logits is None else (id(logits), 0 if logits.is_inference() else version_of(logits))


# Stored pickles name the next two functions.
def _forward(model: HuggingFaceModel, batch: Mapping[str, torch.Tensor]) -> object:
    fused = getattr(patch_of(unwrapped(model.model)), "rewrite", None)
    model._liger_scored = False
    if not (isinstance(fused, FusedModel) and is_labelled(batch)):
        return type(model).forward(model, batch)
    made: list[tuple[torch.Tensor, tuple[int, int] | None]] = []
    fused.targets_to_score = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    try:
        with model.model.register_forward_hook(
            lambda _, __, out: made.append((out.logits, _logits_now(out)))
        ):
            outputs = type(model).forward(model, batch)
    finally:
        fused.targets_to_score = None
    # If the wrapper has done anything to the logits, its own loss must read them.
    model._liger_scored = [state for _, state in made] == [_logits_now(outputs)] and "loss" in outputs
    return outputs


def _loss(model: HuggingFaceModel, outputs: Mapping[str, torch.Tensor], batch: object) -> torch.Tensor:
    return outputs["loss"] if vars(model).get("_liger_scored") else type(model).loss(model, outputs, batch)
