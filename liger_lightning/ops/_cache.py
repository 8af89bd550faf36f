"""This module holds what a model's mixers remember between the steps of decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.transfers import send


class Entry(NamedTuple):
    """One call of an op remembers these. With `by_row`, each has a row for each reply that is running."""

    tensors: list[Tensor]
    by_row: bool


class Cache:
    """It serves `group` replies to each prompt. Every pass through the model makes the same calls in turn.

    In the first pass the ops get the prompts, and each one adds an entry. In a later pass they get one token
    of each running reply, and update their entries in place. All that changes between those passes is on
    the device, so a CUDA graph of one serves for the next.

    Attributes:
        slots: How many of a reply's tokens can be stored.
        rows: The number of each running reply.
        starts, lengths: Where its prompt lies among the prompts' tokens. The length is 0 once it has ended.
        step: How many of each reply's tokens are stored.
    """

    def __init__(self, lengths: Sequence[int], group: int, slots: int, device: torch.device) -> None:
        self.group, self.slots, self.longest = group, slots, max(lengths)
        own = torch.tensor(lengths, device="cpu")
        self.starts, self.lengths = (
            send(x.repeat_interleave(group), device) for x in (own.cumsum(0) - own, own)
        )
        self.rows = torch.arange(len(lengths) * group, device=device)
        self.step = self.rows.new_zeros(1)
        self.has_prompts = False
        self._entries: list[Entry] = []
        self._taken = 0

    def add(self, tensors: list[Tensor], by_row: bool) -> None:
        self._entries.append(Entry(tensors, by_row))

    def take(self) -> list[Tensor]:
        """Returns what the same call added in the first pass."""
        self._taken += 1
        return self._entries[(self._taken - 1) % len(self._entries)].tensors

    def start_step(self) -> None:
        self.has_prompts, self._taken = True, 0

    def end_step(self) -> None:
        if self._taken != len(self._entries):
            raise RuntimeError(
                "The model ran other layers for a new token than for its prompt. Use its own generate."
            )
        self.step += 1

    def keep(self, places: Tensor) -> None:
        """Goes on with only these of the running replies."""
        self.rows, self.starts, self.lengths = self.rows[places], self.starts[places], self.lengths[places]
        for entry in self._entries:
            if entry.by_row:
                entry.tensors[:] = [x[places] for x in entry.tensors]
