"""This module has the fixed sizes that a graph is captured for, and a batch's place in them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....block.dropout import halves
from ....kernels.attention_tree import TreeTables
from ....ops._attention import PrefixTree
from ...core.layout import Layout

# So many int32 values fill 16 bytes. Triton builds a kernel anew for a pointer that is not aligned so.
_ALIGNED = 4
_LEAST_SPACING = 16


def rounded_up(tokens: int) -> int:
    """Returns a capacity.

    There are sixteen for each doubling, but none closer than a matrix product's tiles.
    """
    size = 1 << (tokens - 1).bit_length()
    spacing = max(size // 32, min(size // 8, 128), _LEAST_SPACING)
    return -(-tokens // spacing) * spacing


class Capacity(NamedTuple):
    """It says how many tokens and examples a capture can take."""

    tokens: int
    segments: int  # The spare rows take one of them. Those that are left over are empty.
    has_tree: bool = False  # The segments are the nodes of a prefix tree.

    @classmethod
    def of(cls, layout: Layout) -> "Capacity":
        """Returns the least that takes the batch."""
        lengths = layout.segments.lengths
        return cls(
            -(-sum(lengths) // _LEAST_SPACING) * _LEAST_SPACING,
            len(lengths) + 1,
            layout.segments.tree is not None,
        )

    def holds(self, other: "Capacity") -> bool:
        return self.tokens >= other.tokens and self.segments >= other.segments

    def widened(self, earlier: "Sequence[Capacity]") -> "Capacity":
        """Returns a capacity with room for later batches, given those of the `earlier` captures.

        Segments cost little: only a few idle programs in attention. The most tokens so far set the pool's
        size, so those are rounded up only when a second batch comes that near.
        """
        most, tokens = max(self.segments, *(x.segments for x in earlier), 8), rounded_up(self.tokens)
        is_a_record = all(rounded_up(x.tokens) < tokens for x in earlier)
        return Capacity(self.tokens if is_a_record else tokens, 1 << (most - 1).bit_length(), self.has_tree)


class Table(NamedTuple):
    """It holds all that the graphs read of a batch's layout, as views of one tensor that one copy fills."""

    whole: Tensor
    places: Tensor  # It has the place of each row's token in the flattened batch.
    columns: Tensor
    keys: Tensor  # It has a row with the dropout key of each block.
    cu_seqlens: Tensor
    tree: PrefixTree | None

    @classmethod
    def empty(cls, capacity: Capacity, blocks: int, device: torch.device) -> "Table":
        tokens, count = capacity.tokens, capacity.segments
        shapes = [(tokens,), (tokens,), (blocks, _ALIGNED), (count + 1,)]
        shapes += [x.shape for x in TreeTables.of([-1] * count, [0] * count)[:3]] if capacity.has_tree else []
        sizes = [-(-math.prod(shape) // _ALIGNED) * _ALIGNED for shape in shapes]
        whole = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        parts = zip(whole.split(sizes), shapes, strict=True)
        places, columns, keys, cu_seqlens, *rest = (x[: math.prod(shape)].view(shape) for x, shape in parts)
        tree = PrefixTree(TreeTables(rest[0], rest[1], rest[2], 2 * tokens)) if rest else None
        return cls(whole, places, columns, keys, cu_seqlens, tree)

    def fill(self, layout: Layout, keys: list[int]) -> None:
        """Copies a batch's layout in.

        `layout` is on the host. Spare rows repeat the first token, so they are finite wherever it is.
        """
        tokens, rows = sum(layout.segments.lengths), len(self.places)
        host = torch.empty(len(self.whole), dtype=torch.int32, device="cpu", pin_memory=self.whole.is_cuda)
        values = host.numpy()

        def part(view: Tensor) -> NDArray[np.int32]:
            return values[view.storage_offset() :][: view.numel()].reshape(view.shape)

        values[:tokens] = (
            torch.arange(tokens, device="cpu") if layout.index is None else layout.index
        ).numpy()
        values[tokens:rows] = values[0]
        part(self.columns)[:] = values[:rows] % layout.shape[1]
        if keys:
            part(self.keys)[: len(keys), :2] = list(map(halves, keys))
        bounds = part(self.cu_seqlens)
        bounds[:] = rows
        bounds[: len(layout.segments.cu_seqlens)] = layout.segments.cu_seqlens.numpy()
        if self.tree is not None and (tree := layout.segments.tree) is not None:
            parents = [*tree.parents, *[-1] * (len(bounds) - 1 - len(tree.parents))]
            tables = TreeTables.of(parents, np.diff(bounds).tolist())
            for view, table in zip(self.tree.tables[:3], tables[:3], strict=True):
                part(view)[:] = table.numpy()
        self.whole.copy_(host, non_blocking=True)

    def gather(self, x: Tensor, axis: int, shape: tuple[int, int], out: Tensor) -> None:
        """Copies to `out` the rows' values of `x`, whose tokens lie along `axis`.

        All of the batch's rows may share them.
        """
        if axis and x.shape[axis - 1] == shape[0] > 1:
            torch.index_select(x.flatten(axis - 1, axis), axis - 1, self.places, out=out.squeeze(axis - 1))
        else:
            torch.index_select(x, axis, self.columns, out=out)
