"""A card for the CPU. It counts the bytes of every live tensor, and runs out of memory."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from liger_lightning.rewrite.runtime import card, offload


class StandInCard(TorchDispatchMode):
    def __init__(self, size):
        super().__init__()
        self.size, self.live, self.used, self.peak, self.driver_calls = size, {}, 0, 0, 0

    def allocated(self):
        return self.used

    def limit(self):
        self.driver_calls += 1
        return self.size

    def hold(self, tensors):
        for x in tensors:
            if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta:
                storage = x.untyped_storage()
                if id(storage) not in self.live:
                    self.live[id(storage)] = storage.nbytes()
                    self.used += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.used)
        if self.used > self.size:
            raise torch.OutOfMemoryError(f"{self.used} bytes are over the stand-in card's {self.size}.")

    def _free(self, key):
        self.used -= self.live.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self.hold([result] if isinstance(result, torch.Tensor) else tree_leaves(result))
        return result


@contextmanager
def on_a_card(size, *models):
    """The host has no room, since nothing can be offloaded from a CPU."""
    own = StandInCard(size)
    own.hold(x for model in models for x in (*model.parameters(), *model.buffers()))
    with mock.patch.object(card, "card_of", lambda _: own), mock.patch.object(offload, "host_room", int), own:
        yield own


@contextmanager
def with_room(size):
    """A card that counts nothing, for tests that need only be told that there is so much room."""
    own = StandInCard(size)
    with mock.patch.object(card, "card_of", lambda _: own), mock.patch.object(offload, "host_room", int):
        yield own
