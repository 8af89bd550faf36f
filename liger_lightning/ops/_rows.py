"""This module gathers rows and puts them back.

No gradient needs an atomic sum, so each has the same bits on every run.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.tensors import is_transformed, reshaped_apart
from ._autograd import Context, FusedFunction


class _Take(FusedFunction):
    has_second_derivative = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.rows = index, len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return place_rows(grad, ctx.index, ctx.rows), None


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index) if is_transformed() else _Take.apply(x, index)


def place_rows(x: Tensor, index: Tensor, rows: int) -> Tensor:
    """Returns a tensor of `rows` rows that holds x's at `index`, and zeros elsewhere."""
    return x.new_zeros((rows, *x.shape[1:])).index_copy_(0, index, x)


class Copies(NamedTuple):
    """It relates a run of tokens, some of which repeat others, to the distinct tokens alone.

    Attributes:
        sources: For each token, its distinct one.
        firsts: For each distinct token, its first copy.
        order, offsets: The tokens, sorted by their source, and where each source's begin.
    """

    sources: Tensor
    firsts: Tensor
    order: Tensor
    offsets: Tensor

    def repeat(self, x: Tensor) -> Tensor:
        """Returns a row for each token, from the distinct tokens' rows."""
        return x.index_select(0, self.sources) if is_transformed() else _Repeat.apply(x, self, False)

    def sum(self, x: Tensor) -> Tensor:
        """Returns the sum of each distinct token's copies, rounded once. It is `repeat`'s gradient."""
        return _Repeat.apply(x, self, True)

    def take(self, x: Tensor) -> Tensor:
        return take_rows(x, self.firsts)

    def place(self, x: Tensor) -> Tensor:
        """Returns `x` at the first copies, and zeros at the others. It is `take`'s gradient."""
        return place_rows(x, self.firsts, len(self.sources))


class _Repeat(FusedFunction):
    has_second_derivative = True

    @staticmethod
    def forward(ctx: Context, x: Tensor, copies: Copies, sums: bool) -> Tensor:
        ctx.copies, ctx.sums = copies, sums
        if not sums:
            return x.index_select(0, copies.sources)
        total = F.embedding_bag(copies.order, x.detach().contiguous().flatten(1), copies.offsets, mode="sum")
        return reshaped_apart(total, (len(total), *x.shape[1:]))

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Repeat.apply(grad, ctx.copies, not ctx.sums), None, None


def on_the_host(counts: Tensor) -> list[int]:
    """Returns counts that decide which rows are scored. It waits for the device once."""
    if not is_transformed():
        return counts.tolist()
    try:
        return [int(count) for count in counts]
    except RuntimeError as error:
        raise RuntimeError(
            "This loss picks the rows that count, so torch.func.vmap cannot map over its targets or its "
            "mask. Loop over them. For a rewritten model, call liger_lightning.revert(model) first."
        ) from error


class ScoredRows:
    """Finds the `count` positions of `target` that are not ignored, with no wait for the device."""

    def __init__(self, target: Tensor, ignore_index: int, count: int) -> None:
        self.shape, self.index = target.shape, None
        if count < target.numel():
            self.index = (target.flatten() == ignore_index).to(torch.uint8).argsort(stable=True)[:count]

    def take(self, x: Tensor) -> Tensor:
        """Returns those positions of a tensor whose leading dimensions are the target's."""
        rows = x.reshape(self.shape.numel(), *x.shape[len(self.shape) :])
        return rows if self.index is None else take_rows(rows, self.index)

    def spread(self, values: Tensor, blank: int = 0) -> Tensor:
        if self.index is not None:
            values = values.new_full((self.shape.numel(),), blank).index_copy(0, self.index, values)
        return values.reshape(self.shape)
