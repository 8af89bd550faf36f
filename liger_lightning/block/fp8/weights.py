"""This module casts the weights of sibling layers to one matrix in e4m3.

Each row has its own scale. The transpose sums over the rows, so it takes the greatest of those for all.
"""

import torch
from torch import Tensor

from ... import kernels
from ...ops._fp8 import E4M3
from ..context import BlockContext
from .operands import casts


class Kept:
    """These casts last from one call to the next.

    Weights can change unseen by the host: through `.data`, a fused optimizer or a load. So each use hashes
    them on the device, and casts them again unless the hash is the same.
    """

    def __init__(self) -> None:
        self.held: tuple[Tensor, ...] | None = None  # The hash, the matrix, its scales and its transpose.


class Weights:
    """Serves one call of a block. It casts what a product asks for, and holds that until `release`."""

    def __init__(self, parts: list[Tensor], kept: Kept | None) -> None:
        self.parts, self.kept = parts, kept
        self.sizes = tuple(map(len, parts))
        self.shape = sum(self.sizes), parts[0].shape[1]
        self.scales: Tensor | None = None
        self.matrix: Tensor | None = None
        self.transpose: Tensor | None = None
        self.held: tuple[Tensor, ...] | None = None  # This call left it in `kept`.

    def straight(self, context: BlockContext) -> tuple[Tensor, Tensor]:
        """Returns the matrix as (outputs, inputs), and a column of scales."""
        if self.matrix is None:
            # A graph replays its kernels on the same memory, which therefore has to be its own.
            in_graph = self.parts[0].is_cuda and torch.cuda.is_current_stream_capturing()
            if self.kept is None or in_graph or not context.ops.uses_triton:
                self.kept = None
                self._cast_straight(context)
            else:
                self._refresh(context, self.kept)
        assert self.matrix is not None and self.scales is not None
        return self.matrix, self.scales

    def transposed(self, context: BlockContext) -> tuple[Tensor, Tensor]:
        """Returns the matrix as (inputs, outputs), and one scale. A forward pass must have come first."""
        if self.kept is not None and self.kept.held is not self.held:
            self._refresh(context, self.kept)  # A forward in between may have cast other values over ours.
        assert self.scales is not None
        scale = self.scales.amax()
        return self._cast_transposed(context, scale) if self.transpose is None else self.transpose, scale

    def release(self) -> None:
        if self.kept is None:
            self.matrix = self.transpose = None

    def _cast_straight(
        self, context: BlockContext, unless_equal: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.matrix is None or self.scales is None:
            self.matrix = self.parts[0].new_empty(self.shape, dtype=E4M3)
            self.scales = self.parts[0].new_empty((self.shape[0], 1), dtype=torch.float32)
        outs = zip(
            self.matrix.split_with_sizes(self.sizes), self.scales.split_with_sizes(self.sizes), strict=True
        )
        for part, out in zip(self.parts, outs, strict=True):
            if unless_equal is None:
                casts(context).by_row(part, True, out)
            else:
                kernels.fp8.by_row(part, True, out, unless_equal)
        return self.matrix, self.scales

    def _cast_transposed(
        self, context: BlockContext, scale: Tensor, unless_equal: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        if self.transpose is None:
            self.transpose = self.parts[0].new_empty(self.shape[::-1], dtype=E4M3)
        for part, out in zip(self.parts, self.transpose.split_with_sizes(self.sizes, 1), strict=True):
            if unless_equal is None:
                casts(context).transpose(part, scale, out)
            else:
                kernels.fp8.transpose(part, scale, out, unless_equal)
        return self.transpose

    def _refresh(self, context: BlockContext, kept: Kept) -> None:
        checksum, both = kernels.fp8.checksum(self.parts), None
        held, kept.held = kept.held, None  # If a launch fails, nothing half written stays.
        if held is not None and held[1].shape == self.shape and held[1].device == checksum.device:
            both, (self.matrix, self.scales, self.transpose) = (checksum, held[0]), held[1:]
        matrix, scales = self._cast_straight(context, both)
        transpose = self._cast_transposed(context, scales.amax(), both)
        kept.held = self.held = checksum, matrix, scales, transpose
