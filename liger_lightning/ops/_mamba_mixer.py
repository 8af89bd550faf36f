"""This module holds a Mamba-2 layer's settings, and its steps from the projection to the gated norm."""

from typing import NamedTuple

from torch import Tensor

from ._cached_recurrences import cached_convolution, cached_scan
from ._convolution import convolve
from ._delta_mixer import DeltaSegments
from ._mamba_scan import ScanSettings, scan


def without_holes(rows: DeltaSegments, x: Tensor) -> Tensor:
    """Returns spread rows with zeros between the tokens. The state decays there, but takes nothing in."""
    return rows.spread(rows.gathered(x))


class MambaMixer(NamedTuple):
    settings: ScanSettings
    activation: str  # After the convolution.
    norm_groups: int

    def in_groups(self, x: Tensor) -> Tensor:
        """Returns x as the gated norm takes it: (tokens, groups, size)."""
        return x.unflatten(1, (self.norm_groups, -1))

    def split(self, projected: Tensor) -> list[Tensor]:
        """Returns the gate, xbc and dt, as views of the projection's output."""
        heads = self.settings.heads
        return list(projected.split_with_sizes([heads.widths[0], sum(heads.widths), heads.heads], 1))

    def mix(
        self,
        rows: DeltaSegments,
        backend: str,
        mask: Tensor | None,
        xbc: Tensor,
        dt: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *vectors: Tensor,
    ) -> Tensor:
        """Returns the scan's output. `mask` is zero for padding, and `vectors` are the scan's weights."""
        if rows.cache is not None:
            xbc = cached_convolution(rows.cache, xbc, weight, bias, rows.cu_seqlens, self.activation, backend)
            return cached_scan(rows.cache, (xbc, dt, *vectors), self.settings, rows.cu_seqlens, backend)
        xbc = convolve(rows.spread(xbc), weight, bias, rows.cu_seqlens, self.activation, backend, rows.forks)
        xbc = without_holes(rows, xbc) if mask is None else (xbc * mask.reshape(-1, 1)).to(xbc.dtype)
        inputs = xbc, rows.spread(dt), *vectors
        return rows.gathered(scan(self.settings, rows.cu_seqlens, backend, *inputs, forks=rows.forks))
