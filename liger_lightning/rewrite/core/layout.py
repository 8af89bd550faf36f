"""A layout says where a batch's sequences lie: as the host plans it, and as tensors on the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..._compat.tensors import reshaped_apart
from ..._compat.transfers import send
from ...ops._attention import Segments
from ...ops._rows import place_rows, take_rows
from .batch_info import BatchInfo


@dataclass(frozen=True)
class Layout:
    """It moves tensors between the padded batch and one row of its real tokens."""

    shape: tuple[int, int]
    index: Tensor | None  # It has the real tokens' places in the flat batch, or is None if none is dropped.
    segments: Segments

    def to(self, device: torch.device) -> "Layout":
        """Returns the layout on `device`. The host does not wait for the copy."""
        segments = self.segments
        if segments.cu_seqlens.device == device:
            return self
        moved = replace(
            segments, cu_seqlens=send(segments.cu_seqlens, device), columns=send(segments.columns, device)
        )
        return Layout(self.shape, send(self.index, device), moved)

    def compact(self, x: Tensor) -> Tensor:
        """Returns what the layers work on: the real tokens as one row. `x` may be that already."""
        if self.index is None or x.shape[:2] != self.shape:
            return x
        return take_rows(x.flatten(0, 1), self.index)[None]

    def restore(self, x: Tensor) -> Tensor:
        """Returns `x` in the caller's shape, with zeros for the padding. It may have that shape already."""
        if self.index is None or x.shape[:2] == self.shape:
            return x
        rows = place_rows(x.flatten(0, 1), self.index, self.shape[0] * self.shape[1])
        # It is not a view, from which an in-place change would drop FSDP's backward hook.
        return reshaped_apart(rows, (*self.shape, *x.shape[2:]))

    def compact_along(self, x: Tensor, axis: int) -> Tensor:
        """Compacts something that each token has along `axis`, such as a RoPE table.

        All rows may share it.
        """
        rows, length = self.shape
        axis += x.ndim
        if self.index is None or axis < 0 or x.shape[axis] != length:
            return x
        if axis and x.shape[axis - 1] == rows > 1:
            return x.flatten(axis - 1, axis).index_select(axis - 1, self.index).unsqueeze(axis - 1)
        return x.index_select(axis, self.index % length)


class SteadyShapes:
    """It says which dense shapes are worth the tenth of a second that cuDNN spends on each new one."""

    def __init__(self) -> None:
        self.known: set[tuple[int, int]] = set()
        self.recent: list[tuple[int, int]] = []

    def admits(self, shape: tuple[int, int]) -> bool:
        self.recent = [*self.recent[-3:], shape]
        if len(self.known) < 4 or self.recent == [shape] * 4:
            self.known.add(shape)
        return shape in self.known


def lay_out(batch: BatchInfo, drop_padding: bool, steady: SteadyShapes | None = None) -> Layout:
    """Returns a layout on the host. Padding that is kept belongs to the example before it."""
    rows, length = batch.real.shape
    index = columns = None
    if drop_padding and batch.padded:
        starts, real = batch.starts, batch.real.copy()
        if not real.any():  # One token keeps every parameter in the graph, so that other ranks do not wait.
            real[0, 0] = starts[0, 0] = True
        index, starts = torch.from_numpy(np.flatnonzero(real)), starts[real]
        columns = (index % length).int() if batch.has_holes else None
    else:
        starts = batch.restarts.copy()
        starts[:, 0] = True
    bounds = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
    cu_seqlens, lengths = torch.from_numpy(bounds), tuple(np.diff(bounds).tolist())
    is_steady = (
        index is None and len(lengths) == rows and steady is not None and steady.admits((rows, length))
    )
    return Layout((rows, length), index, Segments(cu_seqlens, lengths, max(lengths), columns, is_steady))
