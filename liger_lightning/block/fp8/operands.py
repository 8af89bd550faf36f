"""The forms in which activations and gradients reach an FP8 product."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ... import kernels
from ...ops import _fp8
from ..context import BlockContext
from ..record import Record
from ..steps import KernelSteps

# Transposed rows are filled with zeros to a multiple of this, which is a cache line.
_LINE = 128


def casts(context: BlockContext) -> Any:
    """The module with `by_row`, `balance` and `transpose`."""
    return kernels.fp8 if context.steps is KernelSteps else _fp8


@dataclass
class Renormed:
    """A norm's output, as the arguments from which it is worked out again."""

    x: Tensor
    settings: tuple[Any, ...]


@dataclass
class ScaledRows(Record):
    """A cast with a scale for each token. `exact` is what was cast, where that is at hand."""

    values: Tensor
    scales: Tensor
    exact: Tensor | Renormed | None = None

    def __getitem__(self, rows: slice) -> "ScaledRows":
        exact = self.exact[rows] if isinstance(self.exact, Tensor) else None
        return ScaledRows(self.values[rows], self.scales[rows], exact)


def _empty_transposed(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[1], len(x) + -len(x) % _LINE), dtype=_fp8.E4M3)


def transposed(
    context: BlockContext, dy: ScaledRows, x: Any, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The factors of a weight's gradient, which must run along the tokens that it sums over, and its scale.

    x is `ScaledRows`, or else a tensor or `Renormed`, whose rows had `scales` if forward has cast them.
    """
    if isinstance(x, Tensor) and scales is None:
        x = ScaledRows(*casts(context).by_row(x, False))
    is_cast = isinstance(x, ScaledRows)
    dy_divisors, divisors, scale = casts(context).balance(dy.scales, x.scales if is_cast else scales, is_cast)
    casts(context).transpose(dy.values, dy_divisors, first := _empty_transposed(dy.values))
    dy.values = dy.values.new_empty(0)  # The block's widest tensor, which nothing reads again.
    if isinstance(x, ScaledRows):
        casts(context).transpose(x.values, divisors, second := _empty_transposed(x.values))
    elif isinstance(x, Renormed):
        kernels.fp8.transpose_normed(x.x, *x.settings, divisors, second := _empty_transposed(x.x))
    else:
        casts(context).transpose(x, divisors, second := _empty_transposed(x))
    return first, second, scale
