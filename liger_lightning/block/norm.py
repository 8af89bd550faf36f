"""A norm inside the block."""

from dataclasses import dataclass

from torch import Tensor

from ..ops._norm import Norm, no_weight
from .context import BlockContext
from .record import Record
from .steps import Low, NormGrads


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

    def forward(
        self, context: BlockContext, x: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, NormSaved]:
        """The norm of `x + residual`. That sum is what is saved."""
        y, total, rstd = context.steps.norm(self.form, x, residual, self._weight(x), self.bias, context.dtype)
        return y, NormSaved(total, rstd)

    def backward(
        self,
        context: BlockContext,
        dy: Tensor,
        saved: NormSaved,
        skip: Tensor | None = None,
        wants_low: Low = False,
        wants_y: bool = False,
    ) -> tuple[NormGrads, list[Tensor]]:
        """`skip` is added to the input's gradient. The list has the gradients of `trained`."""
        result = context.steps.norm_backward(
            *(self.form, dy, saved.x, self._weight(saved.x), self.bias, saved.rstd, skip),
            trained=True in self.wants,
            wants_low=wants_low,
            wants_y=wants_y,
        )
        both = zip(self.wants, (result.dweight, result.dbias), strict=True)
        return result, [grad for wanted, grad in both if wanted and grad is not None]
