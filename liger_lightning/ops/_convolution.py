"""Private: a short causal convolution of each channel, and its activation, within segments."""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from . import _activation
from ._autograd import Context, FusedFunction, Gradients
from ._backend import launch_directly
from ._precision import widened


def segment_of_each(cu_seqlens: Tensor, tokens: int) -> Tensor:
    places = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens, places, right=True) - 1


def definition(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None
) -> Tensor:
    wide, token = widened(x), torch.arange(len(x), device=x.device)
    before = token - cu_seqlens[segment_of_each(cu_seqlens, len(x))]
    z: Any = 0 if bias is None else bias.to(wide.dtype)
    for back, weights in enumerate(weight[:, 0].to(wide.dtype).flip(1).unbind(1)):
        z = z + weights * torch.where(before[:, None] >= back, wide.roll(back, 0), 0)
    return (z if kind is None else _activation.definition(z, None, kind)).to(x.dtype)


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, cu_seqlens)
        ctx.kind = kind
        return kernels.convolution.forward(x, weight, bias, cu_seqlens, kind)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        trained = any(ctx.needs_input_grad[1:3])
        return *kernels.convolution.backward(dy, *ctx.saved_tensors, ctx.kind, trained), None, None


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None, backend: str
) -> Tensor:
    """x is (tokens, channels). `weight` is a depthwise `Conv1d`'s: (channels, 1, taps)."""
    return (_Fused.apply if launch_directly(backend, x) else definition)(x, weight, bias, cu_seqlens, kind)
