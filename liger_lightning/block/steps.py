"""The leaf ops as explicit forward and backward steps, for the fused block, on either back end."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..ops import _activation, _norm, _rope
from ..ops._norm import Norm
from ..ops._rope import RopeTables

# Whether a gradient is also wanted in the dtype of the work, or as FP8 values and their scales.
Low = bool | Literal["fp8"]


class NormGrads(NamedTuple):
    dx: Tensor
    dweight: Tensor | None
    dbias: Tensor | None
    dx_low: Any  # dx in the `Low` form that was asked for.
    y: Tensor | None  # The forward pass's output again.


class KernelSteps:
    @staticmethod
    def norm(
        norm: Norm,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return kernels.norm.forward(x, residual, weight, bias, norm.eps, norm.centered, norm.offset, dtype)

    @staticmethod
    def norm_backward(
        norm: Norm,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rstd: Tensor | None,
        skip: Tensor | None,
        *,
        trained: bool,
        wants_low: Low,
        wants_y: bool,
    ) -> NormGrads:
        low = scales = None
        if wants_low == "fp8":
            low, scales, _ = kernels.fp8.empty_rows(dy, dy.shape[1], None)
        elif wants_low and dy.dtype != x.dtype:
            low = torch.empty_like(dy, memory_format=torch.contiguous_format)
        y = torch.empty_like(dy, memory_format=torch.contiguous_format) if wants_y else None
        dx, dweight, dbias = kernels.norm.backward(
            dy, x, weight, bias, rstd, norm.centered, norm.offset, trained, skip, low, y, scales
        )
        return NormGrads(
            dx, dweight, dbias, dx if low is None else low if scales is None else (low, scales), y
        )

    @staticmethod
    def activate(kind: str, gate: Tensor, up: Tensor | None) -> Tensor:
        return kernels.activation.forward(gate, up, kind)

    @staticmethod
    def activate_backward(
        kind: str,
        dy: Tensor,
        gate: Tensor,
        up: Tensor | None,
        dgate: Tensor,
        dup: Tensor | None,
        wants_y: bool,
    ) -> Tensor | None:
        y = torch.empty_like(dy, memory_format=torch.contiguous_format) if wants_y else None
        kernels.activation.backward(dy, gate, up, kind, dgate, dup, y)
        return y

    @staticmethod
    def rotate(
        q: Tensor, k: Tensor, rope: RopeTables, backward: bool, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """q and k are (tokens, heads, size)."""
        return kernels.rope.rotate(q, k, rope.cos, rope.sin, backward, rope.interleaved, rope.places, out)


def pull_back(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    """`function`'s output, then the gradient of each input."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        y = function(*leaves).to(dy.dtype)
    grads = iter(torch.autograd.grad(y, [x for x in leaves if x is not None], dy))
    return [y.detach(), *(None if x is None else next(grads) for x in leaves)]


class TorchSteps(KernelSteps):
    """The same steps from the plain definitions, with gradients by autograd."""

    @staticmethod
    def norm(
        norm: Norm,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        total = x if residual is None else x + residual
        return _norm.definition(total, weight, bias, norm).to(dtype), total, None

    @staticmethod
    def norm_backward(
        norm: Norm,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rstd: Tensor | None,
        skip: Tensor | None,
        *,
        trained: bool,
        wants_low: Low,
        wants_y: bool,
    ) -> NormGrads:
        y, dx, dweight, dbias = pull_back(
            lambda x, w, b: _norm.definition(x, w, b, norm), dy, x, weight, bias
        )
        assert dx is not None
        dx = dx if skip is None else dx + skip
        return NormGrads(dx, dweight, dbias, dx.to(dy.dtype) if wants_low else None, y)

    @staticmethod
    def activate(kind: str, gate: Tensor, up: Tensor | None) -> Tensor:
        return _activation.definition(gate, up, kind)

    @staticmethod
    def activate_backward(
        kind: str,
        dy: Tensor,
        gate: Tensor,
        up: Tensor | None,
        dgate: Tensor,
        dup: Tensor | None,
        wants_y: bool,
    ) -> Tensor | None:
        y, *grads = pull_back(lambda gate, up: _activation.definition(gate, up, kind), dy, gate, up)
        for out, grad in zip((dgate, dup), grads, strict=True):
            if out is not None and grad is not None:
                out.copy_(grad)
        return y

    @staticmethod
    def rotate(
        q: Tensor, k: Tensor, rope: RopeTables, backward: bool, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        cos, sin = (x[:, None] for x in rope.per_token(len(q)))
        if backward:
            sin = -sin.roll(sin.shape[-1] // 2, -1)
        q, k = (_rope.definition(x, cos, sin, rope.interleaved) for x in (q, k))
        return (q, k) if out is None else (out[0].copy_(q), out[1].copy_(k))
