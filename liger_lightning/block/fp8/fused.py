"""This module turns a branch's projections into FP8, and has its norm and activation write FP8 for them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ... import kernels
from ..branch import Branch
from ..context import BlockContext
from ..linear import Linear
from ..lora import Lora
from ..mlp import Mlp, MlpSaved
from ..norm import BlockNorm, NormBackward, NormSaved
from ..record import Operand
from .linear import Fp8, as_fp8
from .operands import Renormed, ScaledRows
from .weights import Weights


class Fp8Norm(BlockNorm):
    """This norm comes before FP8 projections. Where they have adapters, it gives its `exact` output too."""

    def __init__(self, norm: BlockNorm, exact: bool) -> None:
        super().__init__(norm.form, norm.weight, norm.bias)
        self.exact = exact
        self.casts_grad = False  # Nothing but FP8 products reads the low form of its input's gradient.

    def passes_gradient_to(self, linear: Linear) -> None:
        self.casts_grad = isinstance(linear, Fp8) and linear.dense.wants[1] is None

    def forward(
        self, context: BlockContext, x: Tensor, residual: Tensor | None = None
    ) -> tuple[Operand, NormSaved]:
        if not context.ops.uses_triton:
            return super().forward(context, x, residual)
        form, exact = self.form, context.dtype if self.exact else None
        outputs, total, rstd = kernels.fp8.norm(
            x, residual, self._weight(x), self.bias, form.eps, form.centered, form.offset, exact
        )
        y, saved = ScaledRows(*outputs), NormSaved(total, rstd)
        if not (self.exact or context.recompute.keeps_activations):  # A weight's gradient then rounds once.
            y.exact = self._again(saved)
        return y, saved

    def _again(self, saved: NormSaved) -> Renormed:
        assert saved.rstd is not None
        return Renormed(saved.x, self._weight(saved.x), self.bias, saved.rstd, self.form)

    def backward(
        self,
        context: BlockContext,
        dy: Tensor,
        saved: NormSaved,
        skip: Tensor | None = None,
        wants_low: bool = False,
        wants_y: bool = False,
    ) -> NormBackward:
        if not context.ops.uses_triton:
            return super().backward(context, dy, saved, skip, wants_low, wants_y)
        if wants_low and self.casts_grad:
            dx, low, y, grads = self._backward_with_cast(dy, saved, skip, wants_y and self.exact)
        else:
            dx, low, y, grads = super().backward(context, dy, saved, skip, wants_low, wants_y and self.exact)
        return dx, low, self._again(saved) if wants_y and not self.exact else y, grads

    def _backward_with_cast(
        self, dy: Tensor, saved: NormSaved, skip: Tensor | None, wants_y: bool
    ) -> NormBackward:
        assert saved.rstd is not None
        form, weight, trained = self.form, self._weight(saved.x), True in self.wants
        values, scales, _ = kernels.fp8.empty_rows(dy, dy.shape[1], None)
        y = torch.empty_like(dy, memory_format=torch.contiguous_format) if wants_y else None
        dx, dweight, dbias = kernels.norm.backward(
            dy,
            saved.x,
            weight,
            self.bias,
            saved.rstd,
            form.centered,
            form.offset,
            trained,
            skip,
            values,
            y,
            scales,
        )
        return dx, ScaledRows(values, scales), y, self._wanted(dweight, dbias)


@dataclass
class Fp8Mlp(Mlp):
    """This activation comes before an FP8 projection."""

    exact: bool  # An adapter reads its output.
    casts_grads: bool  # Nothing but FP8 products reads what its backward pass gives.

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Operand | None, MlpSaved]:
        if not (context.ops.uses_triton and wants_output):
            return super().forward(context, parts, wants_output, kept)
        exact = context.dtype if self.exact else None
        y = ScaledRows(*kernels.fp8.activate(*self._gate_and_up(parts), self.kind, exact))
        return y, MlpSaved(parts, y if context.recompute.keeps_activations else None)

    def backward(
        self, context: BlockContext, dy: Tensor, saved: MlpSaved, wants_output: bool
    ) -> tuple[list[Operand], Operand | None, list[Tensor]]:
        if not (context.ops.uses_triton and self.casts_grads):
            return super().backward(context, dy, saved, wants_output)
        wants_y = wants_output and saved.activation is None
        grads, y = kernels.fp8.activate_backward(dy, *self._gate_and_up(saved.parts), self.kind, wants_y)
        return [ScaledRows(*grads)], saved.activation if y is None else ScaledRows(*y), []


def in_fp8(branch: Branch, inputs: Weights | None, output: Weights | None) -> Branch:
    """Returns the branch in FP8. Projections for which no `Weights` are given stay as they are."""
    adapts_inputs = any(isinstance(part, Lora) for part in branch.inputs)
    adapts_output, branch = isinstance(branch.output, Lora), replace(branch)
    if inputs is not None:
        branch.inputs = [as_fp8(part, inputs) for part in branch.inputs]
        if type(branch.norm) is BlockNorm:
            branch.norm = Fp8Norm(branch.norm, adapts_inputs)
    if output is not None:
        branch.output = as_fp8(branch.output, output)
        if type(branch.core) is Mlp:
            casts_grads = not (adapts_inputs or adapts_output) and all(
                isinstance(part, Fp8) and part.dense.wants[1] is None for part in branch.inputs
            )
            branch.core = Fp8Mlp(branch.core.kind, branch.core.gated, adapts_output, casts_grads)
    return branch
