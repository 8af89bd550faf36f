"""A layout says where a batch's sequences lie: as the host plans it, and as tensors on the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..._compat.tensors import reshaped_apart
from ..._compat.transfers import send
from ...kernels.attention_tree import TreeTables
from ...ops._attention import Examples, PrefixTree, Segments
from ...ops._rows import Copies, place_rows, take_rows
from .batch_info import BatchInfo
from .prefixes import Prefixes


@dataclass(frozen=True)
class Layout:
    """It moves tensors between the padded batch and one row of its real tokens.

    Where examples share their openings, that row has each shared token once.
    """

    shape: tuple[int, int]
    index: Tensor | None  # It has the row's places in the flat batch, or is None if no token is dropped.
    segments: Segments
    repeated_index: Tensor | None = None  # It is what `index` would be if nothing were shared.

    @property
    def examples(self) -> Examples | None:
        """Returns the examples with all their tokens, if they share some."""
        return None if self.segments.tree is None else self.segments.tree.examples

    @property
    def real_index(self) -> Tensor | None:
        """Returns the places of all real tokens in the flat batch, or None if there is no padding."""
        return self.index if self.examples is None else self.repeated_index

    def to(self, device: torch.device) -> "Layout":
        """Returns the layout on `device`. The host does not wait for the copy."""
        if self.segments.cu_seqlens.device == device:
            return self
        moved = _moved(self.segments, device)
        return Layout(self.shape, send(self.index, device), moved, send(self.repeated_index, device))

    def compact(self, x: Tensor) -> Tensor:
        """Returns what the layers work on: the real tokens as one row. `x` may be that already."""
        if self.index is None or x.shape[:2] != self.shape:
            return x
        return take_rows(x.flatten(0, 1), self.index)[None]

    def restore(self, x: Tensor) -> Tensor:
        """Returns `x` in the caller's shape, with zeros for the padding. It may have that shape already."""
        if self.index is None or x.shape[:2] == self.shape:
            return x
        rows = (
            x.flatten(0, 1)
            if (examples := self.examples) is None
            else examples.copies.repeat(x.flatten(0, 1))
        )
        if (index := self.real_index) is not None:
            rows = place_rows(rows, index, self.shape[0] * self.shape[1])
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


def _moved(segments: Segments, device: torch.device) -> Segments:
    if (tree := segments.tree) is not None and tree.examples is not None:
        tables = (send(x, device) if isinstance(x, Tensor) else x for x in tree.tables)
        copies = Copies(*(send(x, device) for x in tree.examples.copies))
        tree = PrefixTree(
            TreeTables._make(tables), tree.parents, Examples(_moved(tree.examples.segments, device), copies)
        )
    cu_seqlens, columns = send(segments.cu_seqlens, device), send(segments.columns, device)
    return replace(segments, cu_seqlens=cu_seqlens, columns=columns, tree=tree)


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


def lay_out(
    batch: BatchInfo, drop_padding: bool, steady: SteadyShapes | None = None, prefixes: Prefixes | None = None
) -> Layout:
    """Returns a layout on the host. Padding that is kept belongs to the example before it."""
    if prefixes is not None:
        return _with_shared(lay_out(batch, True), prefixes)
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


def _with_shared(apart: Layout, prefixes: Prefixes) -> Layout:
    sources, firsts = prefixes.sources()
    counts = np.bincount(sources)
    order, offsets = sources.argsort(kind="stable"), counts.cumsum() - counts
    copies = Copies(*map(torch.from_numpy, (sources, firsts, order, offsets)))
    parents = tuple(node.parent for node in prefixes.nodes)
    lengths = tuple(node.end - node.start for node in prefixes.nodes)
    tree = PrefixTree(TreeTables.of(parents, lengths), parents, Examples(apart.segments, copies))
    cu_seqlens = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))
    segments = Segments(cu_seqlens, lengths, apart.segments.longest, None, False, tree=tree)
    index = copies.firsts if apart.index is None else torch.from_numpy(apart.index.numpy()[firsts])
    return Layout(apart.shape, index, segments, apart.index)
