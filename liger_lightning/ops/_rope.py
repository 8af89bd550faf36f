"""This module holds rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from .._compat.tensors import is_batched_gradient, is_transformed
from ._autograd import Context, FusedFunction, Gradients, refuse_transform
from ._backend import (
    Backend,
    Implementation,
    OnTriton,
    fused_backend,
)

# Which columns of a head turn together: i and i + half, or 2i and 2i + 1. For the second, a model's cos and
# sin hold a value for each column, or one for each pair in their first half. A short table is that half.
PAIRINGS = ("halves", "interleaved", "interleaved, half table", "halves, short table")


class RopeTables(NamedTuple):
    """These are cos and sin in halves, and each token's row in them if that is not its own index."""

    cos: Tensor
    sin: Tensor
    places: Tensor | None
    interleaved: bool

    def per_token(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Returns cos and sin as (tokens, rotary size)."""
        cos, sin = self.cos.flatten(0, 1), self.sin.flatten(0, 1)
        places = torch.arange(tokens, device=cos.device) if self.places is None else self.places
        return cos[places % len(cos)], sin[places % len(cos)]


def in_halves(table: Tensor, pairing: str) -> Tensor:
    """Returns cos or sin with the pairs' first columns in its first half, and their second ones after."""
    if pairing == "halves":
        return table
    if pairing == "interleaved":
        return torch.cat((table[..., ::2], table[..., 1::2]), -1)
    return torch.cat(
        [table if pairing.endswith("short table") else table[..., : table.shape[-1] // 2]] * 2, -1
    )


def is_interleaved(pairing: str) -> bool:
    return pairing.startswith("interleaved")


def definition(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates the leading `cos.shape[-1]` columns of x. cos and sin broadcast against them."""
    rotary = cos.shape[-1]
    leading = in_halves(x[..., :rotary], "interleaved" if interleaved else "halves")
    first, second = leading[..., : rotary // 2], leading[..., rotary // 2 :]
    turned = (leading * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)
    turned = torch.stack(turned.chunk(2, -1), -1).flatten(-2) if interleaved else turned
    return turned if rotary == x.shape[-1] else torch.cat((turned, x[..., rotary:]), -1)


QAndK = tuple[Tensor, Tensor]


class TorchRope(Implementation):
    """q and k are (tokens, heads, size). The results go into `out` if that is given."""

    def forward(self, q: Tensor, k: Tensor, tables: RopeTables, out: QAndK | None = None) -> QAndK:
        return self._rotate(q, k, tables, False, out)

    def backward(self, dq: Tensor, dk: Tensor, tables: RopeTables, out: QAndK | None = None) -> QAndK:
        return self._rotate(dq, dk, tables, True, out)

    def _rotate(self, q: Tensor, k: Tensor, tables: RopeTables, backward: bool, out: QAndK | None) -> QAndK:
        cos, sin = (x[:, None] for x in tables.per_token(len(q)))
        if backward:
            sin = -sin.roll(sin.shape[-1] // 2, -1)
        q, k = (definition(x, cos, sin, tables.interleaved) for x in (q, k))
        return (q, k) if out is None else (out[0].copy_(q), out[1].copy_(k))


class TritonRope(OnTriton, TorchRope):
    """The tokens may also be two dimensions, a batch and a length."""

    def forward(self, q: Tensor, k: Tensor, tables: RopeTables, out: QAndK | None = None) -> QAndK:
        return kernels.rope.rotate(
            q, k, tables.cos, tables.sin, False, tables.interleaved, tables.places, out
        )

    def backward(self, dq: Tensor, dk: Tensor, tables: RopeTables, out: QAndK | None = None) -> QAndK:
        return kernels.rope.rotate(
            dq, dk, tables.cos, tables.sin, True, tables.interleaved, tables.places, out
        )


BACKENDS = (TritonRope(), TorchRope())


class _Fused(FusedFunction):
    """The rotation is linear, so each direction is the other's gradient, to any order."""

    has_second_derivative = True

    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor, tables: RopeTables, backward: bool, fused: TorchRope
    ) -> QAndK:
        ctx.save_for_backward(tables.cos, tables.sin)
        ctx.settings = tables.interleaved, backward, fused
        return (fused.backward if backward else fused.forward)(q, k, tables)

    @staticmethod
    def backward(ctx: Context, dq: Tensor, dk: Tensor) -> Gradients:
        (cos, sin), (interleaved, backward, fused) = ctx.saved_tensors, ctx.settings
        tables = RopeTables(cos, sin, None, interleaved)
        if is_batched_gradient(dq) or is_batched_gradient(dk):
            refuse_transform()
        if torch.is_grad_enabled() or is_transformed():
            dq, dk = _Fused.apply(dq, dk, tables, not backward, fused)
        else:
            dq, dk = (fused.forward if backward else fused.backward)(dq, dk, tables)
        return dq, dk, None, None, None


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
    """Rotates q and k, (batch, heads, length, head size), by cos and sin, (batch or 1, length, rotary size).

    Columns past the rotary size pass through. The results keep the dtypes of q and k.
    """
    if not fits(q, k, cos, sin):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, cos, sin))
        raise ValueError(
            f"q, k, cos and sin have shapes {shapes}. Give q and k as (batch, heads, length, head size), and "
            "cos and sin as (batch or 1, length, rotary size), with an even rotary size up to the head size."
        )
    return rotate(q, k, cos, sin, False, backend)


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backend: str
) -> tuple[Tensor, Tensor]:
    # The kernel has no gradient for learned angles.
    if (fused := fused_backend(BACKENDS, q, backend)) and not (cos.requires_grad or sin.requires_grad):
        tables = RopeTables(cos, sin, None, interleaved)
        q, k = _Fused.run(q.transpose(1, 2), k.transpose(1, 2), tables, False, fused)
        return q.transpose(1, 2), k.transpose(1, 2)
    cos, sin = cos[:, None], sin[:, None]
    return definition(q, cos, sin, interleaved), definition(k, cos, sin, interleaved)
