"""This module checks masks that other code has built, which may let tokens see more, as images' do."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.transfers import send
from ...ops._two_way_spans import TwoWaySpans
from .batch_info import BatchInfo, Flags


class GivenMasks:
    """It judges the masks of one batch. With `keeps_padding`, pad positions must get their own values too."""

    def __init__(self, batch: BatchInfo, device: torch.device, keeps_padding: bool = False) -> None:
        self.batch, self.device, self.keeps_padding = batch, device, keeps_padding
        self.seen: list[tuple[object, int | None, Flags | None]] = []
        self._spans: dict[tuple[int, torch.device], TwoWaySpans] = {}

    @cached_property
    def examples(self) -> Tensor:
        """Returns the number of each token's example in its row, from 1. Padding has 0."""
        return send(torch.from_numpy(self.batch.starts.cumsum(1) * self.batch.real).int(), self.device)

    def is_usual(self, mask: object, window: int | None) -> bool:
        """Returns whether each real token sees just its example's in the window, up to itself."""
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return True
        return (sees_next := self._read(mask, window)) is not None and not sees_next.any()

    def spans_of(self, mask: object, window: int | None, device: torch.device) -> TwoWaySpans | None:
        """Returns the spans of real tokens that see each other both ways, if only they make it unusual."""
        if (sees_next := self._read(mask, window)) is None or not sees_next.any():
            return None
        if (key := (id(sees_next), device)) not in self._spans:
            self._spans[key] = TwoWaySpans.of(sees_next, device)
        return self._spans[key]

    def _read(self, mask: object, window: int | None) -> Flags | None:
        """Flags the real tokens that are in one span with the next. It waits once a mask.

        It returns None if the mask is anything but the usual one with such spans.
        """
        for earlier, its_window, found in self.seen:
            # Reentrant checkpointing replays a layer with detached arguments.
            if its_window == window and (earlier is mask or _same_memory(earlier, mask)):
                return found
        self.seen.append((mask, window, self._compare(mask, window)))
        return self.seen[-1][2]

    def _compare(self, mask: object, window: int | None) -> Flags | None:
        length = self.batch.real.shape[1]
        if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (length, length)):
            return None
        if mask.is_floating_point():  # Anything but 0 and "hidden" is a bias.
            seen, hidden = mask == 0, mask < -1e4
        else:
            seen, hidden = mask != 0, mask == 0
        examples = self.examples.to(mask.device)
        goes_on = (examples[:, 1:] == examples[:, :-1]) & (examples[:, 1:] > 0)
        sees_next = F.pad(seen[:, 0].diagonal(1, 1, 2) & goes_on, (0, 1))
        spans = (~sees_next.roll(1, 1)).cumsum(1)
        reach = spans[:, None, :, None] >= spans[:, None, None]
        reach = reach if window is None else reach.triu_(1 - window)
        queries, keys = examples[:, None, :, None], examples[:, None, None]
        is_right = torch.where(reach & (keys > 0), seen, hidden)
        fits = (is_right | (queries == 0) | ((keys > 0) & (keys != queries))).all()
        answers = torch.cat([fits[None], sees_next.flatten()]).cpu().numpy()
        return answers[1:][self.batch.real.ravel()] if answers[0] else None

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
