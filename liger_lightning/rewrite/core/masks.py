"""This module checks masks that other code has built, which may let tokens see more, as images' do."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._compat.transfers import send
from .batch_info import BatchInfo


class GivenMasks:
    """It judges the masks of one batch. With `keeps_padding`, pad positions must get their own values too."""

    def __init__(self, batch: BatchInfo, device: torch.device, keeps_padding: bool = False) -> None:
        self.batch, self.device, self.keeps_padding = batch, device, keeps_padding
        self.seen: list[tuple[object, int | None, bool]] = []

    @cached_property
    def examples(self) -> Tensor:
        """Returns the number of each token's example in its row, from 1. Padding has 0."""
        return send(torch.from_numpy(self.batch.starts.cumsum(1) * self.batch.real).int(), self.device)

    def is_usual(self, mask: object, window: int | None) -> bool:
        """Returns whether each real token sees just its example's in the window. It waits once a mask."""
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return True
        for earlier, its_window, verdict in self.seen:
            # Reentrant checkpointing replays a layer with detached arguments.
            if its_window == window and (earlier is mask or _same_memory(earlier, mask)):
                return verdict
        self.seen.append((mask, window, self._compare(mask, window)))
        return self.seen[-1][2]

    def _compare(self, mask: object, window: int | None) -> bool:
        length = self.batch.real.shape[1]
        if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (length, length)):
            return False
        if mask.is_floating_point():  # Anything but 0 and "hidden" is a bias.
            seen, hidden = mask == 0, mask < -1e4
        else:
            seen, hidden = mask != 0, mask == 0
        examples = self.examples.to(mask.device)
        queries, keys = examples[:, None, :, None], examples[:, None, None]
        reach = torch.ones((length, length), dtype=torch.bool, device=mask.device).tril_()
        reach = reach if window is None else reach.triu_(1 - window)
        is_right = torch.where(reach & (keys > 0), seen, hidden)
        return bool((is_right | (queries == 0) | ((keys > 0) & (keys != queries))).all())

    def isolating(self, mask: object) -> Tensor | None:
        """Returns `mask` with packed examples hidden from each other, or None if its kind cannot say that."""
        if not (isinstance(mask, Tensor) and mask.ndim == 4):
            return None
        examples = send(torch.from_numpy(self.batch.restarts.cumsum(1)), mask.device)
        apart = examples[:, None, :, None] != examples[:, None, None]
        if mask.is_floating_point():
            return torch.where(apart, torch.finfo(mask.dtype).min, mask)
        # Some models mark what is seen, and some what is hidden. A real token always sees itself.
        row, column = np.argwhere(self.batch.real)[0]
        seen = mask[min(row, len(mask) - 1), 0, min(column, mask.shape[2] - 1), column]
        return torch.where(apart, seen.logical_not().to(mask.dtype), mask)


def _same_memory(a: object, b: object) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_set_to(b)
