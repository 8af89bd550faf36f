"""Keeps weighted means over microbatches and ranks on the device, until they are read."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.transfers import Readout
from ..ranks import Ranks


class PendingMeans(NamedTuple):
    names: list[str]
    readout: Readout

    def read(self) -> tuple[dict[str, float], bool]:
        """Returns the means that count anything, and whether any rank set the flag."""
        *values, flags = self.readout.read()
        totals = zip(self.names, values[::2], values[1::2], strict=True)
        return {name: total / count for name, total, count in totals if count}, flags > 0


class MeanTracker:
    """Sums weighted values by name. Every rank must add the same names."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, mean: Tensor, count: Tensor) -> None:
        count = count.double()
        sums = torch.stack([mean.detach().double() * count, count])
        self._sums[name] = self._sums[name] + sums if name in self._sums else sums

    def send(self, ranks: Ranks, flag: bool = False) -> PendingMeans:
        """Starts the sums on their way to the host, and begins afresh."""
        sums, self._sums = dict(sorted(self._sums.items())), {}
        raised = torch.full((1,), float(flag), dtype=torch.float64, device=ranks.device)
        return PendingMeans(list(sums), Readout(ranks.total(torch.cat([*sums.values(), raised]))))
