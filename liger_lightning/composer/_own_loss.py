"""Fuses the loss of a HuggingFaceModel that works it out from logits, as llm-foundry's MPT does."""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._compat.modules import children_of, is_bookkeeping
from .._compat.tensors import version_of
from .._compat.wrappers import unwrapped
from ..rewrite.core.declined import Declined
from ..rewrite.core.patch import patch_of
from ..rewrite.modules.head.deferral import predicts_next_token
from ..rewrite.probing import stand_in
from ..rewrite.probing.branches import require_no_branch
from ..rewrite.probing.code import Code, code_of, require_stateless
from ..rewrite.probing.fingerprint import verdict
from ..rewrite.probing.probe import leaving_unchanged, sample
from ..rewrite.runtime.model import FusedModel
from ._metrics import is_labelled
from ._overrides import override


def install(model: HuggingFaceModel, device: torch.device) -> None:
    """If `loss` is the usual next-token one, makes the inner model compute it, where FSDP can follow."""
    if _has_the_usual_loss(model, device, ()):
        override(model, "forward", _forward)
        override(model, "loss", _loss)


def _has_the_usual_loss(model: HuggingFaceModel, device: torch.device, columns: Iterable[str]) -> bool:
    """Each step asks again, since a setting of the loss may have changed."""
    code = code_of(type(model), "loss")
    if code.state is not None or code.names & set(columns) - {"labels"}:
        return False
    twin = stand_in.shell(model)
    for name in vars(twin).keys() - (code.names - {"loss"}):
        if not is_bookkeeping(name):
            del vars(twin)[name]
    children = model.named_children()
    children_of(twin).update({name: x for name, x in children if name in code.names and x is not model.model})
    held = Code.of_attributes(twin, code)
    try:
        return (held is None or held.state is None) and verdict(_probe, twin, code, device)
    except Declined:
        return False


def _probe(wrapper: nn.Module, code: Code, device: torch.device) -> bool:
    twin = stand_in.of(wrapper)

    def their_loss(logits: Tensor, labels: Tensor, **_: object) -> Tensor:
        # It runs on the device, as flash-attn's cross-entropy must.
        outputs = CausalLMOutputWithPast(logits=logits.to(device))
        return type(twin).loss(twin, outputs, {"labels": labels.to(device)}).cpu()

    require_stateless(x for child in twin.children() for x in child.modules())
    with leaving_unchanged(twin.modules()):
        if code.is_foreign:
            code.require_one_mode()
            batch = sample(2, 5, 7), torch.randint(7, (2, 5))
            require_no_branch(their_loss, batch, {}, (2, 5), is_a_loss=True)
        return predicts_next_token(their_loss)


def _logits_now(outputs: object) -> tuple[int, int] | None:
    """Returns a value that stays the same while the logits are neither replaced nor changed in place."""
    logits = getattr(outputs, "logits", None)
    return None if logits is None else (id(logits), 0 if logits.is_inference() else version_of(logits))


# Stored pickles name the next two functions.
def _forward(model: HuggingFaceModel, batch: Mapping[str, Tensor]) -> object:
    fused = getattr(patch_of(unwrapped(model.model)), "rewrite", None)
    model._liger_scored = False
    is_ours = isinstance(fused, FusedModel) and is_labelled(batch)
    if not (is_ours and _has_the_usual_loss(model, batch["labels"].device, batch)):
        return type(model).forward(model, batch)
    assert isinstance(fused, FusedModel)
    made: list[tuple[Tensor, tuple[int, int] | None]] = []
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


def _loss(model: HuggingFaceModel, outputs: Mapping[str, Tensor], batch: object) -> Tensor:
    return outputs["loss"] if vars(model).get("_liger_scored") else type(model).loss(model, outputs, batch)
