"""Private: a gate on each head's output, after an RMSNorm if there is a weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ._autograd import Context, FusedFunction, Gradients
from ._backend import launch_directly
from ._precision import widened

GATES = ("silu", "sigmoid")


def definition(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str) -> Tensor:
    wide = widened(x)
    if weight is not None:
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.to(wide.dtype)
    return (wide * (F.silu if kind == "silu" else torch.sigmoid)(widened(gate))).to(x.dtype)


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str
    ) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.settings = eps, kind
        return kernels.gated_norm.forward(x, gate, weight, eps, kind)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        trained = ctx.needs_input_grad[2]
        grads = kernels.gated_norm.backward(dy, *ctx.saved_tensors, *ctx.settings, trained, False)
        return *grads[:3], None, None


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str, backend: str) -> Tensor:
    """x and the gate are (tokens, heads, size)."""
    return (_Fused.apply if launch_directly(backend, x) else definition)(x, gate, weight, eps, kind)
