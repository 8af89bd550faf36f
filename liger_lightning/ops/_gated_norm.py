"""This module gates each head's output, with an RMSNorm if there is a weight.

The heads share the weight, unless it is as wide as all of them together.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ._autograd import Context, FusedFunction, Gradients, pull_back
from ._backend import (
    Implementation,
    OnTriton,
    fused_backend,
)
from ._precision import widened

GATES = ("silu", "sigmoid")  # These act on the norm's output.
SILU_FIRST = "silu_first"  # This acts on its input.


def definition(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str) -> Tensor:
    wide, factor = widened(x), (torch.sigmoid if kind == "sigmoid" else F.silu)(widened(gate))
    if kind == SILU_FIRST:
        wide = wide * factor
    if weight is not None:
        scales = weight.to(wide.dtype).reshape(-1, x.shape[-1])
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * scales
    return (wide if kind == SILU_FIRST else wide * factor).to(x.dtype)


class TorchGatedNorm(Implementation):
    def forward(self, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str) -> Tensor:
        return definition(x, gate, weight, eps, kind)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        gate: Tensor,
        weight: Tensor | None,
        eps: float,
        kind: str,
        trained: bool,
        wants_y: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Returns the gradients of x, the gate and a `trained` weight, and the output if it is wanted."""
        y, dx, dgate, dweight = pull_back(partial(definition, eps=eps, kind=kind), dy, x, gate, weight)
        return dx, dgate, dweight if trained else None, y if wants_y else None


class TritonGatedNorm(OnTriton, TorchGatedNorm):
    def forward(self, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str) -> Tensor:
        return kernels.gated_norm.forward(x, gate, weight, eps, kind)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        gate: Tensor,
        weight: Tensor | None,
        eps: float,
        kind: str,
        trained: bool,
        wants_y: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return kernels.gated_norm.backward(dy, x, gate, weight, eps, kind, trained, wants_y)


BACKENDS = (TritonGatedNorm(), TorchGatedNorm())


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        gate: Tensor,
        weight: Tensor | None,
        eps: float,
        kind: str,
        fused: TorchGatedNorm,
    ) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps, ctx.kind, ctx.fused = eps, kind, fused
        return fused.forward(x, gate, weight, eps, kind)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        x, gate, weight = ctx.saved_tensors
        fused: TorchGatedNorm = ctx.fused
        grads = fused.backward(dy, x, gate, weight, ctx.eps, ctx.kind, ctx.needs_input_grad[2], False)
        return *grads[:3], None, None, None


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str, backend: str) -> Tensor:
    """Returns the gated output. x and the gate are (tokens, heads, size)."""
    if fused := fused_backend(BACKENDS, x, backend):
        return _Fused.apply(x, gate, weight, eps, kind, fused)
    return definition(x, gate, weight, eps, kind)
