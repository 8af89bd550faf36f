"""This module runs a short causal convolution of each channel, and its activation, within segments."""

from functools import partial

import torch
from torch import Tensor

from .. import kernels
from . import _activation
from ._autograd import Context, FusedFunction, Gradients, pull_back
from ._backend import (
    Implementation,
    OnTriton,
    fused_backend,
)
from ._precision import widened


def segment_of_each(cu_seqlens: Tensor, tokens: int) -> Tensor:
    places = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens, places, right=True) - 1


def definition(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None
) -> Tensor:
    wide, token = widened(x), torch.arange(len(x), device=x.device)
    before = token - cu_seqlens[segment_of_each(cu_seqlens, len(x))]
    z = wide.new_zeros(()) if bias is None else bias.to(wide.dtype)
    for back, weights in enumerate(weight[:, 0].to(wide.dtype).flip(1).unbind(1)):
        z = z + weights * torch.where(before[:, None] >= back, wide.roll(back, 0), 0)
    return (z if kind is None else _activation.definition(z, None, kind)).to(x.dtype)


class TorchConvolution(Implementation):
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None
    ) -> Tensor:
        return definition(x, weight, bias, cu_seqlens, kind)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        trained: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the gradients of x and, if `trained`, of the weight and the bias."""
        _, dx, dweight, dbias = pull_back(
            partial(definition, cu_seqlens=cu_seqlens, kind=kind), dy, x, weight, bias
        )
        return dx, dweight, dbias


class TritonConvolution(OnTriton, TorchConvolution):
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None
    ) -> Tensor:
        return kernels.convolution.forward(x, weight, bias, cu_seqlens, kind)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        trained: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return kernels.convolution.backward(dy, x, weight, bias, cu_seqlens, kind, trained)


BACKENDS = (TritonConvolution(), TorchConvolution())


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        fused: TorchConvolution,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, cu_seqlens)
        ctx.kind, ctx.fused = kind, fused
        return fused.forward(x, weight, bias, cu_seqlens, kind)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        (x, weight, bias, cu_seqlens), trained = ctx.saved_tensors, any(ctx.needs_input_grad[1:3])
        fused: TorchConvolution = ctx.fused
        return *fused.backward(dy, x, weight, bias, cu_seqlens, ctx.kind, trained), None, None, None


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None, backend: str
) -> Tensor:
    """Returns the activated convolution of x, (tokens, channels).

    `weight` is a depthwise `Conv1d`'s: (channels, 1, taps).
    """
    if fused := fused_backend(BACKENDS, x, backend):
        return _Fused.apply(x, weight, bias, cu_seqlens, kind, fused)
    return definition(x, weight, bias, cu_seqlens, kind)
