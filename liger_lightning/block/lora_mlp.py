"""A gated MLP with LoRA on all three projections, whose activation kernels do the adapters' wide products.

Gate and up are saved without their adapters' terms, which both passes add. The activation is never saved.
"""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..ops._backend import triton_multiplies
from ..ops._precision import product
from .branch import Branch, BranchSaved, Projections
from .context import BlockContext
from .linear import Siblings
from .lora import Adapted, Lora, bundled
from .mlp import Mlp, MlpSaved
from .steps import KernelSteps

# Beyond this, the adapters' gradients do not fit a program's registers.
MOST_RANK = 64


def suits(branch: Branch, context: BlockContext) -> bool:
    parts: list[Any] = [*branch.inputs, branch.output]
    if context.steps is not KernelSteps or branch.fp8 or type(branch.core) is not Mlp or len(parts) != 3:
        return False
    if any(type(part) is not Lora or part.dropped or part.base.trained() for part in parts):
        return False
    gate, up, _ = parts
    rank, dtype = gate.a.shape[0], gate.a.dtype
    return (
        all(part.a.shape[0] == rank and part.wants == (dtype, dtype) for part in parts)
        and rank <= MOST_RANK
        and gate.scale == up.scale
        and triton_multiplies(gate.a.device)
    )


def where_it_suits(branch: Branch, context: BlockContext) -> Branch:
    if not suits(branch, context):
        return branch
    return LoraMlp(branch.norm, branch.inputs, branch.core, branch.output, branch.post, branch.scale)


class _GateAndUp(Adapted):
    """Its `dys` are followed by what the kernel has made of them: `dinner`, or None, and B's gradients."""

    def forward(self, context: BlockContext, x: Tensor) -> tuple[list[Tensor], Any]:
        return Siblings.forward(self, context, x)[0], self.saved_for(context, x)

    def input_grad(self, context: BlockContext, dys: list[Tensor]) -> tuple[Tensor, Any]:
        (bundle,), (dgate, dup, dinner, *_) = self.bundles, dys
        dx, dinner = (
            bundle.input_grad(context, dys) if dinner is None else (torch.mm(dinner, bundle.a), dinner)
        )
        return self.parts[1].input_grad(dup, self.parts[0].input_grad(dgate, dx)), dinner

    def parameter_grads(
        self, context: BlockContext, x: Any, dys: list[Any], saved: Any, carried: Any
    ) -> list[Tensor]:
        db_gate, db_up = dys[3:]
        dys.clear()
        da_gate, da_up = product(carried.t(), x, db_gate.dtype).chunk(2)
        return [da_gate, db_gate, da_up, db_up]


class _Down(Adapted):
    """Its input comes with its inner values."""

    def forward(self, context: BlockContext, x: Any) -> tuple[list[Tensor], Any]:
        y, inner = x
        return [self.parts[0].forward(y, torch.mm(inner, self.bundles[0].bs[0].t()))], inner


class LoraMlp(Branch):
    def cast(self, context: BlockContext, stream: int) -> Projections:
        def cast_as(kind: type[Adapted], parts: list[Any]) -> Adapted:
            return kind([part.base.cast(context) for part in parts], bundled(parts, context, stream))

        return Projections(cast_as(_GateAndUp, self.inputs), cast_as(_Down, [self.output]))

    def _adapters(self, cast: Any) -> Any:
        (inputs,), (down,) = cast.inputs.bundles, cast.output.bundles
        kind = self.core.kind  # type: ignore[attr-defined]
        return kernels.lora_mlp.Adapters(*inputs.bs, down.a.contiguous(), inputs.scale, down.scale, kind)

    def run_core(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, wants_output: bool = True
    ) -> Any:
        assert saved.normed is not None
        parts, saved.inputs = cast.inputs.forward(context, saved.normed)
        saved.core = MlpSaved(parts, None)
        return self._adapters(cast).forward(*parts, *saved.inputs, True) if wants_output else None

    def to_the_inputs(
        self, context: BlockContext, cast: Any, saved: BranchSaved, dy: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        adapters, (down,), given = self._adapters(cast), cast.output.bundles, saved.core.parts + saved.inputs
        saved.core, dtype = None, down.wants[0]
        inner = adapters.forward(*given, False)[1] if saved.output is None else saved.output
        dinner, db = down.inner_grad([dy]), product(dy.t(), inner, dtype)
        dgate = cast.output.parts[0].input_grad(dy)
        dup, dinners, (da, *dbs) = adapters.backward(dgate, *given, dinner, dtype)
        return [dgate, dup, dinners, *dbs], [da, db]
