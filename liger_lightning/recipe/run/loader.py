"""Defines the loader that a recipe gives to either trainer."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import torch

from ...monitor.tokens import FILLER
from ..data.feed import Batch, Feed, RowNumbers


def training_batch(feed: Feed, rows: RowNumbers) -> Batch:
    """Returns the rows' batch. With no rows, it is one that neither the loss nor the monitors count."""
    batch = feed.collate(rows)
    return batch if len(rows) else batch | {FILLER: torch.ones(1)}


class RunLoader:
    """Serves the whole run's batches, so that a trainer sees one epoch however many there are."""

    def __init__(self, make: Callable[[int], Batch], count: int) -> None:
        self._make, self._count = lru_cache(maxsize=1)(make), count
        self._next = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        for index in range(self._count):
            self._next = index + 1
            yield dict(self._make(index))  # A copy, since a trainer moves a batch to the device in place.

    def prepare_next(self) -> None:
        """Collates the next batch now, while the GPU is busy."""
        if self._next < self._count:
            self._make(self._next)
