"""Describes tensors that are split between ranks, or read from the disk a part at a time.

Either version of FSDP gives each rank, in order, one run of a flattened weight. So one kind of piece serves
both, and any number of ranks can cut their own from what another number saved.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """Holds the flat `values` from `start` on, of a tensor of `shape`."""

    shape: torch.Size
    start: int
    values: Tensor

    def boxes(self) -> Iterator[tuple[torch.Size, Tensor]]:
        """Yields the piece as rectangular blocks of the tensor, each with its corner."""
        done = 0
        for corner, sizes in _boxes(tuple(self.shape), self.start, self.start + len(self.values)):
            yield torch.Size(corner), self.values[done : done + math.prod(sizes)].view(sizes)
            done += math.prod(sizes)


def _boxes(shape: Sequence[int], start: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the rest of a first row, whole rows, and the start of a last row, and so on within those two."""
    if start < end and not shape:
        yield [], []
    while start < end and shape:
        width = math.prod(shape[1:])
        row, within = divmod(start, width)
        if not within and (rows := (end - start) // width):
            yield [row] + [0] * len(shape[1:]), [rows, *shape[1:]]
            start += rows * width
            continue
        stop = min(end - row * width, width)
        for corner, sizes in _boxes(shape[1:], within, stop):
            yield [row, *corner], [1, *sizes]
        start = row * width + stop


class LazyTensor:
    """This is a tensor that is read only where it is used. A subclass gives `rows`, or its own `run`."""

    shape: torch.Size

    def rows(self, first: int, count: int) -> Tensor:
        raise NotImplementedError

    def run(self, start: int, length: int) -> Tensor:
        width = self.shape[1:].numel()
        first, skipped = divmod(start, width)
        return self.rows(first, math.ceil((skipped + length) / width)).flatten()[skipped : skipped + length]


StoredWeights = dict[str, Tensor | LazyTensor]


def whole(value: Tensor | LazyTensor) -> Tensor:
    return value.run(0, value.shape.numel()).view(value.shape) if isinstance(value, LazyTensor) else value


def run_of(value: LazyTensor | Tensor, start: int, length: int) -> Tensor:
    return (
        value.run(start, length) if isinstance(value, LazyTensor) else value.flatten()[start : start + length]
    )
