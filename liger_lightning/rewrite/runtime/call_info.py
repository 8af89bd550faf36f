"""This module reads a call of a backbone: its batch, and all else that planning needs to know of it."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat.tensors import BUILT_IN_SDPA
from ..._compat.transformers import builds_square_masks
from ..core.auditing import current_audit
from ..core.batch_info import BatchInfo, start_reading
from ..core.calls import Arguments, head_of, parameter_names
from ..core.forward_context import CACHES, ForwardContext, asks_for, inputs_of
from ..core.hooks import any_watches, is_hooked
from ..core.reasons import Reason
from ..discovery.watched import WatchedBackbone
from .planning import CallInfo, Fallback

# We know what these mean. Any other argument, unless it is None or False, may change what attention does.
_UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "per_layer_inputs"}
_UNDERSTOOD |= {"labels", "shift_labels", "logits_to_keep", "num_items_in_batch"}
_UNDERSTOOD |= {"return_dict", "output_hidden_states", "output_router_logits"}
# Collators that pack rows send these beside `position_ids`, with the same meaning.
PACKING_HINTS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_TYPE_SHIFT = 24  # No vocabulary has more bits.
_NEVER = ("output_attentions", "is_causal", "use_cache", *CACHES)


def batch_of(arguments: Arguments, caller: ForwardContext, reads_tokens: bool) -> BatchInfo | None:
    """Returns the call's batch, or None unless the mask and the positions have one value for each token."""
    inputs = inputs_of(arguments)
    if inputs is None:
        return None
    mask, positions = arguments.get("attention_mask"), positions_of(arguments, caller)
    if _is_built(mask) and caller.model is not None:
        mask = caller.mask
    known, shape = caller.batch, (inputs.shape[0], inputs.shape[1])
    is_the_callers = mask is caller.mask and positions is caller.positions
    # A wrapper hands on either the caller's ids, or what it has looked up for them.
    tokens = arguments.get("input_ids")
    tokens = (caller.tokens if tokens is None else tokens) if reads_tokens else None
    if known is not None and known.real.shape == shape and is_the_callers:
        return known if tokens is caller.tokens else replace(known, tokens=None)
    keys = caller.token_keys if tokens is caller.tokens else tokens
    pending = start_reading(shape, mask, positions, caller.targets, tokens=keys)
    return None if pending is None else pending.result


def positions_of(arguments: Arguments, caller: ForwardContext) -> Tensor | None:
    """Returns the positions. Those on several axes may be a wrapper's own work, so the caller's are used."""
    positions = arguments.get("position_ids")
    if positions is None or (positions.ndim == 3 and caller.model is not None):
        return caller.positions
    return positions


def call_info(
    backbone: nn.Module,
    watched: WatchedBackbone,
    arguments: Arguments,
    caller: ForwardContext,
    batch: BatchInfo,
) -> CallInfo:
    extras, whole = extra_arguments(arguments), None
    if any_watches(watched.hooks_in_use):
        whole = Fallback(Reason.LAYERS_HOOKED)
    elif watched.linear_needs_padding:
        whole = Fallback(Reason.LINEAR, watched.linear_needs_padding)
    return CallInfo(
        obstacle=_obstacle(backbone, arguments, extras),
        not_recognised=_why_no_plan(watched, arguments.get("attention_mask")),
        needs_whole_batch=whole,
        pads_are_read=_pads_are_read(backbone, arguments, caller, batch) if batch.padded else None,
        has_built_mask=_is_built(arguments.get("attention_mask")),
        has_square_masks=not batch.packed or builds_square_masks(getattr(backbone, "config", backbone)),
        has_extra_inputs=bool(extras),
        is_audited=current_audit.get() is not None,
    )


def _why_no_plan(watched: WatchedBackbone, mask: object) -> str:
    if watched.plan is None:
        return watched.declined
    masks = mask.values() if isinstance(mask, Mapping) else [mask]
    if watched.plan.needs_built_mask and not all(getattr(x, "ndim", None) == 4 for x in masks):
        return "their tokens may see later ones, and no wrapper has built a mask that says which"
    return ""


def _obstacle(backbone: nn.Module, arguments: Arguments, extras: list[str]) -> Fallback | None:
    if arguments.get("use_cache") is None and asks_for(backbone, arguments, "use_cache"):
        return Fallback(Reason.CACHE)
    if arguments.get("output_attentions") is None and asks_for(backbone, arguments, "output_attentions"):
        return Fallback(Reason.ATTENTION_WEIGHTS)
    for name in extras:
        if name in _NEVER or name not in parameter_names(backbone):
            return Fallback(Reason.ARGUMENT, name)
    kept = arguments.get("logits_to_keep")
    if type(kept) is int and kept and "logits_to_keep" in parameter_names(backbone):
        return Fallback(Reason.ARGUMENT, "logits_to_keep")  # It may cut the rows short between two layers.
    if F.scaled_dot_product_attention is not BUILT_IN_SDPA:
        return Fallback(Reason.ATTENTION_REPLACED)
    return None


def _pads_are_read(
    backbone: nn.Module, arguments: Arguments, caller: ForwardContext, batch: BatchInfo
) -> Reason | None:
    if caller.pads_are_read is Reason.RERUN:
        return Reason.RERUN
    head = head_of(caller.model) if caller.labelled and caller.model is not None else None
    if is_hooked(backbone) or (head is not None and is_hooked(head)):
        return Reason.OUTPUT_HOOKED
    if asks_for(backbone, arguments, "output_hidden_states"):
        return Reason.HIDDEN_STATES
    return caller.pads_are_read or (Reason.LABELS_DO_NOT_FIT if batch.targets is None else None)


def _is_built(mask: object) -> bool:
    return mask is not None and getattr(mask, "ndim", None) != 2


def extra_arguments(arguments: Arguments) -> list[str]:
    """Returns the names of the arguments whose meaning we do not know."""
    known = _UNDERSTOOD | PACKING_HINTS if arguments.get("position_ids") is not None else _UNDERSTOOD
    given = (
        name for name, x in arguments.items() if x is not None and (x is not False or name == "is_causal")
    )
    return [name for name in given if name not in known]


def other_inputs(arguments: Arguments) -> tuple[str, ...]:
    """Returns the names of the arguments by which rows with the same ids may differ."""
    embedded = (name for name in ("inputs_embeds", "per_layer_inputs") if arguments.get(name) is not None)
    return *embedded, *(name for name in extra_arguments(arguments) if not isinstance(arguments[name], int))


def token_keys(arguments: Arguments) -> tuple[Tensor | None, tuple[str, ...]]:
    """Returns the values that shared tokens must agree in, and the other inputs by which rows may differ.

    A processor marks each token as text or as part of a picture, even in a batch that has no picture.
    """
    ids, others = arguments.get("input_ids"), other_inputs(arguments)
    if isinstance(ids, Tensor) and len(others) == 1 and others[0].endswith("token_type_ids"):
        types = arguments[others[0]]
        if isinstance(types, Tensor) and (types.shape, types.device) == (ids.shape, ids.device):
            return torch.add(ids, types, alpha=1 << _TYPE_SHIFT), ()
    return ids, others
