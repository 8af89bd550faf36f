"""Weighted means over microbatches and ranks, kept on the device until they are read."""

import torch
from torch import Tensor

from .ranks import Ranks


class Tally:
    """Every rank must add the same names."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, mean: Tensor, count: Tensor) -> None:
        count = count.double()
        sums = torch.stack([mean.detach().double() * count, count])
        self._sums[name] = self._sums[name] + sums if name in self._sums else sums

    def take(self, ranks: Ranks, flag: bool = False) -> tuple[dict[str, float], bool]:
        """The means that count anything, and whether any rank set `flag`. Waits for the device once."""
        sums, self._sums = dict(sorted(self._sums.items())), {}
        raised = torch.full((1,), float(flag), dtype=torch.float64, device=ranks.device)
        *values, flags = ranks.total(torch.cat([*sums.values(), raised]))
        totals = zip(sums, values[::2], values[1::2], strict=True)
        return {name: total / count for name, total, count in totals if count}, flags > 0
