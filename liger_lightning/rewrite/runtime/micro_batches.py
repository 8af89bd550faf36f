"""This module counts the forwards of each optimizer step, and keeps weights' casts from one to the next."""

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from ..._compat.accumulation import is_shared
from ...block.kept_casts import KeptCast, cast_bytes, key_of
from ..core.optimizer_steps import optimizer_steps
from . import card

_all: "weakref.WeakSet[MicroBatches]" = weakref.WeakSet()


def release_casts() -> bool:
    """Frees the casts that every rewritten model has kept. Returns whether there were any."""
    return any([micro_batches.release() for micro_batches in _all])  # noqa: C419


class MicroBatches:
    """It expects as many forwards of one backbone as the last step had. The last of them frees the casts."""

    def __init__(self) -> None:
        self.forwards = self.expected = 0
        self._has_added = False
        self._stream: torch.cuda.Stream | None = None
        self._kept: dict[Hashable, KeptCast] = {}
        self._rooms: dict[torch.device, float] = {}
        _all.add(self)

    def on_step(self, updated: set[int]) -> None:
        if self.forwards:  # One step may have several optimizers.
            self.forwards, self.expected = 0, self.forwards if self._has_added else 0
        self._kept, self._rooms, self._has_added, self._stream = {}, {}, False, None

    def begin(self, backbone: nn.Module) -> bool:
        """Counts a training forward. Returns whether its gradients will be added to an earlier one's."""
        self.forwards += 1
        if self.forwards == 1:  # Lightning drops the last step's gradients only after this forward.
            optimizer_steps().listeners.add(self)
            return False
        weight = next((x for x in backbone.parameters() if x.requires_grad), None)
        adds = weight is not None and weight.is_leaf and weight.grad is not None
        self._has_added |= adds
        return adds

    def keeps_casts(self, device: torch.device) -> bool:
        """Returns whether the forward that has begun is to use them. Only one stream may."""
        if self.forwards > self.expected or not self.forwards:
            return False
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._stream = self._stream or stream
        return stream == self._stream

    def release(self) -> bool:
        """Frees the casts, and keeps no more in this step. Returns whether there were any."""
        had_some, self._kept, self.expected = bool(self._kept), {}, 0
        return had_some

    def of(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
        # A frozen weight may be on the card only while its layer runs.
        if (key := key_of(weights, dtype)) is None or not weights[0].requires_grad:
            return None
        is_last = self.forwards >= self.expected
        kept = self._kept.pop(key, None) if is_last else self._kept.get(key)
        if kept is None:
            if is_last or not self._claim(weights[0].device, cast_bytes(weights, dtype)):
                return None
            kept = self._kept[key] = KeptCast(weights, dtype)
            kept.forget()
        elif is_shared(kept.matrix):  # An earlier forward's backward pass has yet to read those values.
            return None
        kept.refresh(weights)
        return kept.matrix.detach()

    def _claim(self, device: torch.device, size: int) -> bool:
        if device not in self._rooms:
            self._rooms[device] = card.room_for_casts(device)
        self._rooms[device] -= size
        return self._rooms[device] >= 0
