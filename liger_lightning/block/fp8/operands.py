"""These are the forms in which activations and gradients reach an FP8 product."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ... import kernels
from ...ops import _fp8
from ...ops._norm import Norm
from ..context import BlockContext
from ..record import Encoded

# Transposed rows are filled with zeros to a multiple of this, which is a cache line.
_LINE = 128


class Casts(Protocol):
    """`ops._fp8` defines these casts, and `kernels.fp8` has their kernels."""

    def by_row(
        self, x: Tensor, tight: bool, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]: ...
    def balance(
        self, dy_scales: Tensor, x_scales: Tensor, is_cast: bool
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    def transpose(self, x: Tensor, scales: Tensor, out: Tensor) -> None: ...


def casts(context: BlockContext) -> Casts:
    if context.ops.uses_triton:
        return kernels.fp8
    return _fp8


@dataclass
class Renormed(Encoded):
    """This is a norm's output, as the arguments from which a kernel works it out again."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    rstd: Tensor
    form: Norm


@dataclass
class ScaledRows(Encoded):
    """This is a cast with a scale for each token. `exact` is what was cast, where that is at hand."""

    values: Tensor
    scales: Tensor
    exact: Tensor | Renormed | None = None

    def __getitem__(self, rows: slice) -> "ScaledRows":
        exact = self.exact[rows] if isinstance(self.exact, Tensor) else None
        return ScaledRows(self.values[rows], self.scales[rows], exact)

    def plain(self) -> Tensor:
        assert isinstance(self.exact, Tensor)
        return self.exact


def _empty_transposed(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[1], len(x) + -len(x) % _LINE), dtype=_fp8.E4M3)


def transposed(
    context: BlockContext, dy: ScaledRows, x: Tensor | ScaledRows | Renormed, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the factors of a weight's gradient, laid out along the tokens that it sums over, and its scale.

    `scales` are those of x's rows, if the forward pass has cast them.
    """
    if isinstance(x, Tensor) and scales is None:
        x = ScaledRows(*casts(context).by_row(x, False))
    scales = x.scales if isinstance(x, ScaledRows) else scales
    assert scales is not None
    dy_divisors, divisors, scale = casts(context).balance(dy.scales, scales, isinstance(x, ScaledRows))
    casts(context).transpose(dy.values, dy_divisors, first := _empty_transposed(dy.values))
    dy.values = dy.values.new_empty(0)  # The block's widest tensor, which nothing reads again.
    if isinstance(x, ScaledRows):
        casts(context).transpose(x.values, divisors, second := _empty_transposed(x.values))
    elif isinstance(x, Renormed):
        form, second = x.form, _empty_transposed(x.x)
        kernels.fp8.transpose_normed(
            x.x, x.weight, x.bias, x.rstd, form.centered, form.offset, divisors, second
        )
    else:
        casts(context).transpose(x, divisors, second := _empty_transposed(x))
    return first, second, scale
