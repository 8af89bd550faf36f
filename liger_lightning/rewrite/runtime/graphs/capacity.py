"""This module has the fixed sizes that a graph is captured for, and a batch's place in them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....block.dropout import halves
from ...core.layout import Layout

# So many int32 values fill 16 bytes. Triton builds a kernel anew for a pointer that is not aligned so.
_ALIGNED = 4


def rounded_up(tokens: int) -> int:
    """Returns a capacity.

    There are eight for each doubling, but none closer than a matrix product's tiles.
    """
    size = 1 << (tokens - 1).bit_length()
    spacing = max(size // 16, min(size // 8, 128), 16)
    return -(-tokens // spacing) * spacing


class Capacity(NamedTuple):
    """It says how many tokens and examples a capture can take."""

    tokens: int
    segments: int  # The spare rows take one of them. Those that are left over are empty.

    @classmethod
    def of(cls, layout: Layout) -> "Capacity":
        return cls(rounded_up(sum(layout.segments.lengths)), len(layout.segments.lengths) + 1)

    def holds(self, other: "Capacity") -> bool:
        return self.tokens >= other.tokens and self.segments >= other.segments

    def widened(self, earlier: "Capacity | None") -> "Capacity":
        """Returns a capacity with segments for later batches.

        They cost little: only a few idle programs in attention.
        """
        most = max(self.segments, earlier.segments if earlier else 0, 8)
        return Capacity(self.tokens, 1 << (most - 1).bit_length())


class Table(NamedTuple):
    """It holds all that the graphs read of a batch's layout, as views of one tensor that one copy fills."""

    whole: Tensor
    places: Tensor  # It has the place of each row's token in the flattened batch.
    columns: Tensor
    keys: Tensor  # It has a row with the dropout key of each block.
    cu_seqlens: Tensor

    @classmethod
    def empty(cls, capacity: Capacity, blocks: int, device: torch.device) -> "Table":
        sizes = [capacity.tokens, capacity.tokens, blocks * _ALIGNED, capacity.segments + 1]
        whole = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        places, columns, keys, cu_seqlens = whole.split(sizes)
        return cls(whole, places, columns, keys.view(blocks, _ALIGNED), cu_seqlens)

    def fill(self, layout: Layout, keys: list[int]) -> None:
        """Copies a batch's layout in.

        `layout` is on the host. Spare rows repeat the first token, so they are finite wherever it is.
        """
        tokens, rows = sum(layout.segments.lengths), len(self.places)
        host = torch.empty(len(self.whole), dtype=torch.int32, device="cpu", pin_memory=self.whole.is_cuda)
        values, start = host.numpy(), len(host) - len(self.cu_seqlens)
        values[:tokens] = (
            torch.arange(tokens, device="cpu") if layout.index is None else layout.index
        ).numpy()
        values[tokens:rows] = values[0]
        values[rows : 2 * rows] = values[:rows] % layout.shape[1]
        if keys:
            values[2 * rows : start].reshape(-1, _ALIGNED)[: len(keys), :2] = list(map(halves, keys))
        values[start:] = rows
        values[start : start + len(layout.segments.cu_seqlens)] = layout.segments.cu_seqlens.numpy()
        self.whole.copy_(host, non_blocking=True)

    def gather(self, x: Tensor, axis: int, shape: tuple[int, int], out: Tensor) -> None:
        """Copies to `out` the rows' values of `x`, whose tokens lie along `axis`.

        All of the batch's rows may share them.
        """
        if axis and x.shape[axis - 1] == shape[0] > 1:
            torch.index_select(x.flatten(axis - 1, axis), axis - 1, self.places, out=out.squeeze(axis - 1))
        else:
            torch.index_select(x, axis, self.columns, out=out)
