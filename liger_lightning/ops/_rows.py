"""Gather rows and put them back. No row is named twice, so neither gradient needs an atomic sum."""

from typing import Any

import torch
from torch import Tensor


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.rows = index, len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return place_rows(grad, ctx.index, ctx.rows), None


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    return _Take.apply(x, index)


def place_rows(x: Tensor, index: Tensor, rows: int) -> Tensor:
    """A matrix of `rows` rows that holds x's at `index`, and zeros elsewhere."""
    return x.new_zeros((rows, x.shape[1])).index_copy_(0, index, x)
