"""This module runs a short causal convolution of each channel, and its activation, within segments.

In a prefix tree, the tokens before a segment are those of its ancestors.
"""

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
from ._forks import NO_FORKS, Forks
from ._precision import widened


def segment_of_each(cu_seqlens: Tensor, tokens: int) -> Tensor:
    places = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens, places, right=True) - 1


def _previous(cu_seqlens: Tensor, tokens: int, forks: Forks) -> Tensor:
    """Returns the place of the token before each one, or -1 where there is none."""
    token, segment = torch.arange(tokens, device=cu_seqlens.device), segment_of_each(cu_seqlens, tokens)
    # A root's parent is -1, and so ends at 0.
    parents_end = 0 if forks.nodes is None else cu_seqlens[forks.nodes[segment, 0] + 1]
    return torch.where(token > cu_seqlens[segment], token, parents_end) - 1


def definition(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    kind: str | None,
    forks: Forks = NO_FORKS,
) -> Tensor:
    rows, previous = widened(x), _previous(cu_seqlens, len(x), forks)
    z = rows.new_zeros(()) if bias is None else bias.to(rows.dtype)
    for back, weights in enumerate(weight[:, 0].to(rows.dtype).flip(1).unbind(1)):
        if back:
            earlier = rows.roll(1, 0) if forks.nodes is None else rows[previous]
            rows = torch.where(previous[:, None] >= 0, earlier, 0)
        z = z + weights * rows
    return (z if kind is None else _activation.definition(z, None, kind)).to(x.dtype)


class TorchConvolution(Implementation):
    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        forks: Forks,
    ) -> Tensor:
        return definition(x, weight, bias, cu_seqlens, kind, forks)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        trained: bool,
        forks: Forks,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the gradients of x and, if `trained`, of the weight and the bias."""
        _, dx, dweight, dbias = pull_back(
            partial(definition, cu_seqlens=cu_seqlens, kind=kind, forks=forks), dy, x, weight, bias
        )
        return dx, dweight, dbias


class TritonConvolution(OnTriton, TorchConvolution):
    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        forks: Forks,
    ) -> Tensor:
        return kernels.convolution.forward(x, weight, bias, cu_seqlens, kind, forks.nodes)

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        kind: str | None,
        trained: bool,
        forks: Forks,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return kernels.convolution.backward(dy, x, weight, bias, cu_seqlens, kind, trained, forks.nodes)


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
        forks: Forks,
        fused: TorchConvolution,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, cu_seqlens)
        ctx.kind, ctx.forks, ctx.fused = kind, forks, fused
        return fused.forward(x, weight, bias, cu_seqlens, kind, forks)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        (x, weight, bias, cu_seqlens), trained = ctx.saved_tensors, any(ctx.needs_input_grad[1:3])
        fused: TorchConvolution = ctx.fused
        grads = fused.backward(dy, x, weight, bias, cu_seqlens, ctx.kind, trained, ctx.forks)
        return *grads, None, None, None, None


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    kind: str | None,
    backend: str,
    forks: Forks = NO_FORKS,
) -> Tensor:
    """Returns the activated convolution of x, (tokens, channels).

    `weight` is a depthwise `Conv1d`'s: (channels, 1, taps).
    """
    if fused := fused_backend(BACKENDS, x, backend):
        return _Fused.apply(x, weight, bias, cu_seqlens, kind, forks, fused)
    return definition(x, weight, bias, cu_seqlens, kind, forks)
