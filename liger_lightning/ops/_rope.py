"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend import Backend, kernels, launch_directly


def definition(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the leading `cos.shape[-1]` columns of x. cos and sin broadcast against them."""
    rotary = cos.shape[-1]
    first, second = x[..., : rotary // 2], x[..., rotary // 2 : rotary]
    turned = (x[..., :rotary] * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)
    return turned if rotary == x.shape[-1] else torch.cat((turned, x[..., rotary:]), -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return kernels("rope").rotate(q, k, cos, sin, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        dq, dk = kernels("rope").rotate(dq, dk, *ctx.saved_tensors, True)
        return dq, dk, None, None


def fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        q.ndim == k.ndim == 4
        and cos.ndim == 3
        and cos.shape == sin.shape
        and q.shape[0] == k.shape[0]
        and q.shape[2:] == k.shape[2:]
        and cos.shape[0] in (1, q.shape[0])
        and cos.shape[1] == q.shape[2]
        and 0 < cos.shape[2] <= q.shape[3]
        and cos.shape[2] % 2 == 0
    )


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """Rotate q and k, (batch, heads, length, head size), by cos and sin, (batch or 1, length, rotary size).

    Columns past the rotary size pass through. The results keep the dtypes of q and k.
    """
    if not fits(q, k, cos, sin):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, cos, sin))
        raise ValueError(
            f"q, k, cos and sin have shapes {shapes}. Give q and k as (batch, heads, length, head size), and "
            "cos and sin as (batch or 1, length, rotary size), with an even rotary size up to the head size."
        )
    # The kernel has no gradient for learned angles.
    if launch_directly(backend, q) and not (cos.requires_grad or sin.requires_grad):
        q, k = _Fused.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)
    return definition(q, cos[:, None], sin[:, None]), definition(k, cos[:, None], sin[:, None])
