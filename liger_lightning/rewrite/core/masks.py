"""Masks that a wrapper has built, which may let tokens see more than the causal mask does, as images' do."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._compat.transfers import send
from .batch_info import BatchInfo


class GivenMasks:
    def __init__(self, batch: BatchInfo, device: torch.device) -> None:
        self.batch, self.device = batch, device
        self.seen: list[tuple[Any, int | None, bool]] = []

    @cached_property
    def examples(self) -> Tensor:
        """Which example of its row each token belongs to, from 1; and 0 for padding."""
        return send(torch.from_numpy(self.batch.starts.cumsum(1) * self.batch.real).int(), self.device)

    def is_usual(self, mask: Any, window: int | None) -> bool:
        """Whether each real token sees just its example's tokens in the window. Waits once a mask."""
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return True
        for earlier, its_window, verdict in self.seen:
            # Reentrant checkpointing replays a layer with detached arguments.
            if its_window == window and (earlier is mask or _same_memory(earlier, mask)):
                return verdict
        self.seen.append((mask, window, self._compare(mask, window)))
        return self.seen[-1][2]

    def _compare(self, mask: Any, window: int | None) -> bool:
        length = self.batch.real.shape[1]
        if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (length, length)):
            return False
        if mask.is_floating_point():  # Anything but 0 and "hidden" is a bias.
            seen, hidden = mask == 0, mask < -1e4
        else:
            seen, hidden = mask != 0, mask == 0
        queries, keys = (
            self.examples.to(mask.device)[:, None, :, None],
            self.examples.to(mask.device)[:, None, None],
        )
        reach = torch.ones((length, length), dtype=torch.bool, device=mask.device).tril_()
        reach = reach if window is None else reach.triu_(1 - window)
        is_right = torch.where(reach & (keys > 0), seen, hidden)
        return bool((is_right | (queries == 0) | ((keys > 0) & (keys != queries))).all())

    def isolating(self, mask: Any) -> Tensor | None:
        """`mask`, with packed examples hidden from each other. None if it is of a kind that cannot say so."""
        if not (isinstance(mask, Tensor) and mask.ndim == 4):
            return None
        examples = self.examples.to(mask.device)
        apart = (examples[:, None, :, None] != examples[:, None, None]) & (examples[:, None, :, None] > 0)
        return (
            torch.where(apart, torch.finfo(mask.dtype).min, mask)
            if mask.is_floating_point()
            else mask & ~apart
        )


def _same_memory(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_set_to(b)
