"""This is a gated MLP with LoRA throughout, whose activation kernels also do the adapters' wide products.

Gate and up are saved without their adapters' terms, which both passes add. The activation is never saved.
The frozen layers beneath the adapters may be of any kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import kernels
from ..ops._backend import triton_multiplies
from ..ops._precision import product
from .branch import Branch, BranchSaved, Projections
from .context import BlockContext
from .linear import Linear, Siblings
from .lora import Lora, base_of, bundled
from .mlp import Mlp, MlpSaved
from .record import Encoded, Operand, plain

# Beyond this, the adapters' gradients do not fit a program's registers.
MOST_RANK = 64


def suits(branch: Branch, context: BlockContext) -> bool:
    if not (context.ops.uses_triton and isinstance(branch.core, Mlp) and len(branch.inputs) == 2):
        return False
    parts = [
        part
        for part in (*branch.inputs, branch.output)
        if isinstance(part, Lora) and not part.dropped and not part.base.trained()
    ]
    if len(parts) != 3:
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


class _AdaptersApart(Siblings):
    """These siblings hold their frozen layers and their one bundle of adapters apart."""

    reads_input = True

    def __init__(self, parts: Sequence[Linear], context: BlockContext, stream: int) -> None:
        bases = [base_of(part) for part in parts]
        self.frozen = bases[0].together(bases, context, False, stream)
        (self.bundle,) = bundled(parts, context, stream)

    def holds_copies(self) -> bool:
        return self.frozen.holds_copies()

    def release(self) -> None:
        self.frozen.release()


class _GateAndUp(_AdaptersApart):
    """Its `dys` are followed by what the kernel has made of them: the inner values' gradient, and B's."""

    def forward(self, context: BlockContext, x: Operand) -> tuple[list[Tensor], list[Tensor]]:
        return self.frozen.forward(context, x)[0], [self.bundle.inner(context, plain(x))]

    def input_grad(
        self, context: BlockContext, dys: Sequence[Operand], onto: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        dinner = plain(dys[2])
        return self.frozen.input_grad(context, dys[:2], torch.mm(dinner, self.bundle.a))[0], dinner

    def parameter_grads(
        self,
        context: BlockContext,
        x: Operand | None,
        dys: list[Operand],
        saved: list[Tensor] | None,
        carried: Tensor,
    ) -> list[Tensor]:
        db_gate, db_up = map(plain, dys[3:])
        dys.clear()
        da_gate, da_up = product(carried.t(), plain(x), db_gate.dtype).chunk(2)
        return [da_gate, db_gate, da_up, db_up]


@dataclass
class _Activated(Encoded):
    """This is the activation, with the down adapter's inner values, which the same kernel made."""

    y: Tensor
    inner: Tensor


class _Down(_AdaptersApart):
    def forward(self, context: BlockContext, x: Operand) -> tuple[list[Tensor], list[Tensor]]:
        assert isinstance(x, _Activated)
        return [self.frozen.add_output(context, x.y, torch.mm(x.inner, self.bundle.bs[0].t()))], [x.inner]


class LoraMlp(Branch):
    def cast(self, context: BlockContext, stream: int) -> Projections:
        return Projections(_GateAndUp(self.inputs, context, stream), _Down([self.output], context, stream))

    def _adapters(self, cast: Projections) -> "kernels.lora_mlp.Adapters":
        assert isinstance(cast.inputs, _GateAndUp) and isinstance(cast.output, _Down)
        assert isinstance(self.core, Mlp)
        inputs, down = cast.inputs.bundle, cast.output.bundle
        b_gate, b_up = inputs.bs
        return kernels.lora_mlp.Adapters(
            b_gate, b_up, down.a.contiguous(), inputs.scale, down.scale, self.core.kind
        )

    def run_core(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, wants_output: bool = True
    ) -> Operand | None:
        assert saved.normed is not None
        (gate, up), saved.inputs = cast.inputs.forward(context, saved.normed)
        saved.core = MlpSaved([gate, up], None)
        if not wants_output:
            return None
        assert saved.inputs is not None
        y, inner = self._adapters(cast).forward(gate, up, saved.inputs[0], True)
        assert y is not None
        return _Activated(y, inner)

    def to_the_inputs(
        self, context: BlockContext, cast: Projections, saved: BranchSaved, dy: Operand
    ) -> tuple[list[Operand], list[Tensor]]:
        assert isinstance(cast.inputs, _GateAndUp) and isinstance(cast.output, _Down)
        assert isinstance(saved.core, MlpSaved) and saved.inputs is not None
        adapters, down, dy = self._adapters(cast), cast.output.bundle, plain(dy)
        (gate, up), (inners,), saved.core = saved.core.parts, saved.inputs, None
        inner = adapters.forward(gate, up, inners, False)[1] if saved.output is None else saved.output[0]
        dtype = down.wants[0]
        assert dtype is not None
        dinner, db = down.inner_grad([dy]), product(dy.t(), inner, dtype)
        dgate = cast.output.frozen.input_grad(context, [dy])[0]
        dup, dinners, (da, *dbs) = adapters.backward(dgate, gate, up, inners, dinner, dtype)
        dinners = cast.inputs.bundle.inner_grad([dgate, dup]) if dinners is None else dinners
        return [dgate, dup, dinners, *dbs], [da, db]
