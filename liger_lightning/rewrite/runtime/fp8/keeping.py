"""This module chooses which weights keep their casts from one forward to the next.

That costs two bytes for each value.
"""

import weakref

import torch
from torch import Tensor, nn

from ...._compat.modules import is_fsdp_unit
from ....block.fp8.weights import Kept
from ....block.recompute import Recompute
from ...core.layer_context import LayerContext
from ...core.optimizer_steps import optimizer_steps
from ...core.stats import Stats
from .. import card


class _Use:
    """It holds what is known of one group of siblings."""

    def __init__(self) -> None:
        self.forwards, self.accumulates, self.is_trained = 0, False, False
        self.is_judged = False
        self.kept: Kept | None = None


class _Keeper:
    """It lets weights keep their casts, in the memory that a whole step has left free."""

    def __init__(self) -> None:
        self.uses: weakref.WeakKeyDictionary[nn.Module, _Use] = weakref.WeakKeyDictionary()
        self.rooms: dict[torch.device, float] = {}
        self.stepped = False
        optimizer_steps().listeners.add(self)

    def on_step(self, updated: set[int]) -> None:
        self.stepped = self.stepped or any(use.forwards for use in self.uses.values())
        for use in self.uses.values():
            use.forwards, use.accumulates = 0, use.accumulates or use.forwards > 1
            if use.kept is not None and use.is_trained:
                use.kept.held = None

    def kept_for(self, owner: nn.Module, weights: list[Tensor], keeps_frozen: bool) -> Kept | None:
        use = self.uses.setdefault(owner, _Use())
        use.forwards += torch.is_grad_enabled()
        use.is_trained = any(weight.requires_grad for weight in weights)
        if self.stepped and not use.is_judged and (use.accumulates if use.is_trained else keeps_frozen):
            device, size = weights[0].device, 2 * sum(weight.numel() for weight in weights)
            if device not in self.rooms:
                self.rooms[device] = card.room_for_casts(device)
            use.is_judged = True
            if size <= self.rooms[device]:
                self.rooms[device] -= size
                use.kept = Kept()
        # What inference mode makes could not be used in training.
        return None if torch.is_inference_mode_enabled() else use.kept


_keepers: "weakref.WeakKeyDictionary[Stats, _Keeper]" = weakref.WeakKeyDictionary()


def kept_for(context: LayerContext, layer: nn.Module, owner: nn.Module, weights: list[Tensor]) -> Kept | None:
    """Returns where the weights keep their casts.

    That is None wherever memory is being saved, and in a graph, which casts for itself.
    """
    stats = context.stats
    if (
        Recompute(context.options.recompute).saves_memory
        or context.lacks_room
        or is_fsdp_unit(layer)
        or getattr(layer, "gradient_checkpointing", False)
        or context.key_of is not None
        or (weights[0].is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return None
    if stats not in _keepers:
        _keepers[stats] = _Keeper()
    return _keepers[stats].kept_for(owner, weights, context.recompute.keeps_activations)
