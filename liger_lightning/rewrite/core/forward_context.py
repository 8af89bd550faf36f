"""This module holds what the model round a backbone knows of the batch, and of who will read the output."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .batch_info import BatchInfo, PendingBatchInfo
from .layer_context import ReadAhead
from .reasons import Reason
from .share import Share

CACHES = ("cache", "past_key_values", "cache_params")


@dataclass
class ForwardContext:
    """The outermost rewritten model makes one for each call, and its backbone reads it.

    Attributes:
        mask, positions: As the caller gave them, before a wrapper has built anything from them.
        targets: The labels, shifted to the positions that predict them.
        tokens: The caller's `input_ids`, if examples may share their openings.
        token_keys: Those, with any types of the tokens in their higher bits.
        extra_inputs: The names of the caller's other inputs, such as pictures.
        pads_are_read: Why the values at pad positions may be read at once. None if they can wait.
        reached: A backbone has taken the call.
        skipped: The batch, if the backbone has skipped padding in it.
        revision: A number that the backbone raises whenever its modules have changed.
        share: What this rank runs of a batch whose rows are shared.
        accumulates: An earlier micro-batch of this step has left its gradients.
        unchanged: The ids of the modules that a replay has found to be as they were captured.
        read_ahead: While the backbone runs, the weights that it read before it waited for the batch.
    """

    model: nn.Module | None = None
    mask: Tensor | None = None
    positions: Tensor | None = None
    targets: Tensor | None = None
    pending: PendingBatchInfo | None = None
    labelled: bool = False
    pads_are_read: Reason | None = Reason.NO_LABELS
    reached: bool = False
    skipped: BatchInfo | None = None
    revision: int = 0
    share: Share | None = None
    tokens: Tensor | None = None
    token_keys: Tensor | None = None
    extra_inputs: tuple[str, ...] = ()
    accumulates: bool = False
    unchanged: frozenset[int] | None = None
    read_ahead: ReadAhead | None = None

    @property
    def batch(self) -> BatchInfo | None:
        """Returns what is known of the batch. The first read waits for the device, so it should come late."""
        return None if self.pending is None else self.pending.result


# It is read on the way into the backbone, and never by a layer.
current_forward: ContextVar[ForwardContext | None] = ContextVar("forward", default=None)


def inputs_of(arguments: Mapping[str, object]) -> Tensor | None:
    """Returns the tokens or their embeddings, if the call has any."""
    inputs = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    if isinstance(inputs, Tensor) and inputs.ndim > 1 and inputs.numel() and not inputs.is_meta:
        return inputs
    return None


def is_cached(arguments: Mapping[str, object]) -> bool:
    return bool(arguments.get("use_cache")) or any(arguments.get(name) is not None for name in CACHES)


def is_generating(arguments: Mapping[str, object]) -> bool:
    return not torch.is_grad_enabled() and arguments.get("labels") is None and is_cached(arguments)


def asks_for(module: nn.Module, arguments: Mapping[str, object], name: str) -> bool:
    """Returns whether the call turns this switch on, or leaves it to a config that does."""
    value = arguments.get(name)
    return bool(getattr(getattr(module, "config", None), name, False) if value is None else value)
