"""This module runs a norm inside the block."""

from dataclasses import dataclass

from torch import Tensor

from ..ops._norm import Norm, no_weight
from .context import BlockContext
from .linear import Linear
from .record import Operand, Record

# These are the input's gradient, that in the dtype of the work, the output again, and `trained`'s gradients.
NormBackward = tuple[Tensor, Operand | None, Operand | None, list[Tensor]]


@dataclass
class NormSaved(Record):
    x: Tensor
    rstd: Tensor | None


class BlockNorm(Record):
    def __init__(self, form: Norm, weight: Tensor | None, bias: Tensor | None) -> None:
        self.form, self.weight, self.bias = form, weight, bias
        self.wants = weight is not None and weight.requires_grad, bias is not None and bias.requires_grad

    def trained(self) -> list[Tensor]:
        return [x for x in (self.weight, self.bias) if x is not None and x.requires_grad]

    def _weight(self, x: Tensor) -> Tensor:
        return no_weight(x) if self.weight is None else self.weight

    def _wanted(self, dweight: Tensor | None, dbias: Tensor | None) -> list[Tensor]:
        both = zip(self.wants, (dweight, dbias), strict=True)
        return [grad for wanted, grad in both if wanted and grad is not None]

    def passes_gradient_to(self, linear: Linear) -> None:
        """Says which layer alone reads the low form of the input's gradient, so that it may be encoded."""

    def forward(
        self, context: BlockContext, x: Tensor, residual: Tensor | None = None
    ) -> tuple[Operand, NormSaved]:
        """Returns the norm of `x + residual`. That sum is what is saved."""
        y, total, rstd = context.ops.norm.forward(
            self.form, x, residual, self._weight(x), self.bias, context.dtype
        )
        return y, NormSaved(total, rstd)

    def backward(
        self,
        context: BlockContext,
        dy: Tensor,
        saved: NormSaved,
        skip: Tensor | None = None,
        wants_low: bool = False,
        wants_y: bool = False,
    ) -> NormBackward:
        """`skip` is added to the input's gradient."""
        x, trained = saved.x, True in self.wants
        dx, dweight, dbias, low, y = context.ops.norm.backward(
            self.form, dy, x, self._weight(x), self.bias, saved.rstd, skip, trained, wants_low, wants_y
        )
        return dx, low, y, self._wanted(dweight, dbias) if trained else []
