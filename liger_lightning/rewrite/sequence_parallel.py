"""This module turns sequence parallelism on for a rewritten model, or says why that cannot be."""

import torch.distributed as dist
from torch import nn

from .._compat.modules import children_of
from .._compat.wrappers import unwrapped
from .core.calls import parameter_names
from .core.forward_context import asks_for
from .core.patch import rewrite_of
from .core.reasons import Reason
from .core.share import CannotShareRows as CannotShareRows
from .core.share import SequenceGroup
from .runtime.backbone import FusedBackbone
from .runtime.model import FusedModel, FusedWrapper
from .runtime.planning import CallInfo, Fallback, plan_share


def share_rows(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Makes the ranks of `group` share the tokens of each call that has labels, until the next `apply`.

    They must all make that call, with the same batch. Its output holds only the loss, which is the whole
    batch's. Gradients are right once they are averaged over all ranks, as DDP and FSDP do.
    """
    require_shareable(model, group.size()).sequence_group = SequenceGroup(group)


def require_shareable(model: nn.Module, ranks: int) -> FusedModel:
    """Returns the language model's rewrite, if so many ranks can share its rows. It reads no weight."""
    found = [(x, fused) for x in model.modules() if isinstance(fused := rewrite_of(x), FusedModel)]
    if len(found) != 1 or (path := found[0][1].backbone_path) is None:
        raise CannotShareRows(Reason.NO_BACKBONE.words())
    language_model, fused = found[0]
    if any(isinstance(rewrite_of(module), FusedWrapper) for module in language_model.modules()):
        raise CannotShareRows(Reason.WRAPPED.words())
    _require_shareable_layers(unwrapped(language_model.get_submodule(path)), ranks)
    if asks_for(language_model, {}, "output_router_logits"):
        raise CannotShareRows(Reason.ROUTER_LOSS.words())
    if fused.shift != 1:
        raise CannotShareRows(Reason.LOSS_NOT_A_MEAN.words())
    return fused


def _require_shareable_layers(backbone: nn.Module, ranks: int) -> None:
    fused = rewrite_of(backbone)
    if not isinstance(fused, FusedBackbone):
        raise CannotShareRows(Reason.NO_BACKBONE.words())
    watched = fused.watched
    watched.refresh(backbone)
    for layer, plan in watched.layers(backbone):
        for mixer in plan.mixers:
            module = unwrapped(children_of(layer)[mixer.name])
            if (heads := mixer.strategy.query_heads(module)) is None:
                raise CannotShareRows(Reason.OTHER_MIXER.words(type(module).__name__))
            if heads % ranks:
                raise CannotShareRows(Reason.HEADS_DO_NOT_DIVIDE.words(str(heads)))
            if mixer.strategy.reads_positions and "position_ids" not in parameter_names(backbone):
                raise CannotShareRows(Reason.NEEDS_WHOLE_ROWS.words())
    if watched.linear_needs_padding:
        raise CannotShareRows(Reason.LINEAR_MIXES.words(watched.linear_needs_padding))
    outcome = plan_share(watched.plan, CallInfo(not_recognised=watched.declined), fused.options)
    if isinstance(outcome, Fallback):
        raise CannotShareRows(outcome.words)
