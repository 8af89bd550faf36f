"""A branch with FP8 projections, whose norm and activation write FP8 for them."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ... import kernels
from ..branch import Branch
from ..context import BlockContext
from ..linear import Dense
from ..lora import Lora
from ..mlp import Mlp, MlpSaved
from ..norm import BlockNorm, NormSaved
from ..steps import KernelSteps, Low, NormGrads
from .linear import Fp8, base_of
from .operands import Renormed, ScaledRows
from .weights import Weights


class Fp8Norm(BlockNorm):
    """Before FP8 projections. Where they have adapters, it gives its `exact` output as well."""

    def __init__(self, norm: BlockNorm, exact: bool) -> None:
        super().__init__(norm.form, norm.weight, norm.bias)
        self.exact = exact
        self.casts_grad = False  # Nothing but FP8 products reads the low form of its input's gradient.

    def forward(
        self, context: BlockContext, x: Tensor, residual: Tensor | None = None
    ) -> tuple[Any, NormSaved]:
        if context.steps is not KernelSteps:
            return super().forward(context, x, residual)
        form, exact = self.form, context.dtype if self.exact else None
        outputs, total, rstd = kernels.fp8.norm(
            x, residual, self._weight(x), self.bias, form.eps, form.centered, form.offset, exact
        )
        y, saved = ScaledRows(*outputs), NormSaved(total, rstd)
        if (
            not self.exact and not context.recompute.keeps_activations
        ):  # A weight's gradient then rounds it only once.
            y.exact = self._again(saved)
        return y, saved

    def _again(self, saved: NormSaved) -> Any:
        form = self.form
        return Renormed(saved.x, (self._weight(saved.x), self.bias, saved.rstd, form.centered, form.offset))

    def backward(
        self,
        context: BlockContext,
        dy: Tensor,
        saved: NormSaved,
        skip: Tensor | None = None,
        wants_low: Low = False,
        wants_y: bool = False,
    ) -> tuple[NormGrads, list[Tensor]]:
        if context.steps is not KernelSteps:
            return super().backward(context, dy, saved, skip, wants_low, wants_y)
        casts = wants_low and self.casts_grad
        result, grads = super().backward(
            context, dy, saved, skip, "fp8" if casts else wants_low, wants_y and self.exact
        )
        if casts:
            result = result._replace(dx_low=ScaledRows(*result.dx_low))
        return result._replace(y=self._again(saved)) if wants_y and not self.exact else result, grads


@dataclass
class Fp8Mlp(Mlp):
    """Before an FP8 projection."""

    exact: bool  # An adapter reads its output.
    casts_grads: bool  # Nothing but FP8 products reads what its backward pass gives.

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: Any
    ) -> tuple[Any, MlpSaved]:
        if context.steps is not KernelSteps or not wants_output:
            return super().forward(context, parts, wants_output, kept)
        exact = context.dtype if self.exact else None
        y: Any = ScaledRows(*kernels.fp8.activate(*self._gate_and_up(parts), self.kind, exact))
        return y, MlpSaved(parts, y if context.recompute.keeps_activations else None)

    def backward(
        self, context: BlockContext, dy: Tensor, saved: MlpSaved, wants_output: bool
    ) -> tuple[list[Any], Any, list[Tensor]]:
        if context.steps is not KernelSteps or not self.casts_grads:
            return super().backward(context, dy, saved, wants_output)
        wants_y = wants_output and saved.activation is None
        grads, y = kernels.fp8.activate_backward(dy, *self._gate_and_up(saved.parts), self.kind, wants_y)
        return [ScaledRows(*grads)], ScaledRows(*y) if wants_y else saved.activation, []


def in_fp8(branch: Branch, inputs: Weights | None, output: Weights | None) -> Branch:
    """Projections for which no `Weights` are given stay as they are."""
    adapts_inputs, adapts_output = any(type(x) is Lora for x in branch.inputs), type(branch.output) is Lora
    changes = dict[str, Any]()
    if inputs is not None:
        changes["inputs"] = [Fp8(part, inputs) for part in branch.inputs]
        if type(branch.norm) is BlockNorm:
            changes["norm"] = Fp8Norm(branch.norm, adapts_inputs)
    if output is not None:
        changes["output"] = Fp8(branch.output, output)
        if type(branch.core) is Mlp:
            bases: list[Any] = [base_of(part) for part in branch.inputs]
            casts_grads = (
                inputs is not None
                and not (adapts_inputs or adapts_output)
                and all(base.wants[1] is None for base in bases)
            )
            changes["core"] = Fp8Mlp(branch.core.kind, branch.core.gated, adapts_output, casts_grads)
    branch = replace(branch, **changes)
    branch.fp8 = True
    return branch


def join(branches: list[Branch]) -> None:
    """Have the second branch's norm cast the gradient that the first branch's last projection reads."""
    first, norm = branches[0], branches[-1].norm
    if len(branches) == 2 and type(norm) is Fp8Norm and type(first.output) is Fp8:
        inner = first.output.inner
        is_last = first.post is None and first.scale == 1
        norm.casts_grad = is_last and type(inner) is Dense and inner.wants[1] is None
