"""This module holds the gated delta rule, whose state starts from zero in each segment, or from its parent's.

A row of `qkv` has all heads of q, then of k, then of v. `a` and `b` are (tokens, value heads), and give each
token's decay and beta; `a_log` and `dt_bias` have a value for each head. The result is (tokens, heads, size).
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from . import _backend
from ._autograd import pull_back
from ._backend import (
    is_traced,
    use_triton,
)
from ._chunks import Chunks
from ._forks import NO_FORKS, Forks
from ._precision import widened, without_autocast
from ._recurrence import FusedRecurrence

EPS = 1e-6  # In the norms of q and k.
# The kernels hold a head's state in registers.
LARGEST_KEY = 128


class DeltaHeads(NamedTuple):
    """Each key head serves a group of neighbouring value heads."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        """Returns the widths of q, k and v."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]


def unpacked(
    heads: DeltaHeads, qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, ...]:
    """Returns scaled unit q, unit k, v, log decays and betas, each (tokens, value heads, size or 1)."""
    q, k, v = widened(qkv).split_with_sizes(heads.widths, 1)
    q, k = (torch.unflatten(x, 1, (heads.key_heads, heads.key_size)) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS) for x in (q, k))
    q, k = (x.repeat_interleave(heads.value_heads // heads.key_heads, 1) for x in (q, k))
    steps = -a_log.to(v.dtype).exp() * F.softplus(a.to(v.dtype) + dt_bias.to(v.dtype))
    v = torch.unflatten(v, 1, (heads.value_heads, heads.value_size))
    return q * heads.key_size**-0.5, k, v, steps[..., None], b.to(v.dtype).sigmoid()[..., None]


def definition(heads: DeltaHeads, cu_seqlens: Tensor, qkv: Tensor, *gates: Tensor) -> Tensor:
    """Runs the rule a token at a time."""
    tokens = list(zip(*(x.unbind() for x in unpacked(heads, qkv, *gates)), strict=True))
    rows = []
    for start, end in pairwise(cu_seqlens.tolist()):
        state = widened(qkv.new_zeros((heads.value_heads, heads.key_size, heads.value_size)))
        for q, k, v, step, beta in tokens[start:end]:
            state = state * step.exp()[..., None]
            update = beta * (v - (k[..., None] * state).sum(1))
            state = state + k[..., None] * update[:, None]
            rows.append((q[..., None] * state).sum(1))
    return torch.stack(rows).to(qkv.dtype)


def chunked(
    heads: DeltaHeads, cu_seqlens: Tensor, qkv: Tensor, *gates: Tensor, forks: Forks = NO_FORKS
) -> Tensor:
    """Runs the kernels' equations in PyTorch."""
    chunks = Chunks.of(cu_seqlens, len(qkv), forks)
    q, k, v, steps, beta = map(chunks.cut, unpacked(heads, qkv, *gates))
    between = chunks.decays_between(steps)
    from_start, to_end = steps.cumsum(2).exp(), between[:, :, -1, :, None]
    lower = (beta * between * (k @ k.mT)).tril(-1)
    solvers = torch.linalg.solve_triangular(lower, beta[..., 0].diag_embed(), upper=False, unitriangular=True)
    each = (q * from_start, k * from_start, k * to_end, v, solvers, between * (q @ k.mT), from_start)
    state, rows = v.new_zeros((heads.value_heads, heads.key_size, heads.value_size)), []
    kept: dict[int, Tensor] = {}
    for chunk, parts in enumerate(zip(*map(Tensor.unbind, each), strict=True)):
        asks, reads, writes, values, solver, scores, decay = parts
        state = chunks.entering(chunk, state, kept)
        updates = solver @ (values - reads @ state)
        rows.append(asks @ state + scores @ updates)
        state = decay[:, -1:] * state + writes.mT @ updates
    return chunks.joined(torch.stack(rows)).to(qkv.dtype)


class TorchDeltaRule:
    """`inputs` are qkv, a, b, `a_log` and `dt_bias`."""

    is_fused = False

    def supports(self, heads: DeltaHeads, x: Tensor, backend: str) -> bool:
        return True

    def forward(
        self, heads: DeltaHeads, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> Tensor:
        return chunked(heads, cu_seqlens, *inputs, forks=forks)

    def backward(
        self, dy: Tensor, heads: DeltaHeads, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> list[Tensor]:
        return pull_back(partial(chunked, heads, cu_seqlens, forks=forks), dy, *inputs)[1:]


class TritonDeltaRule(TorchDeltaRule):
    is_fused = True

    def supports(self, heads: DeltaHeads, x: Tensor, backend: str) -> bool:
        return (
            use_triton(backend, x) and heads.key_size <= LARGEST_KEY and _backend.triton_multiplies(x.device)
        )

    def forward(
        self, heads: DeltaHeads, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> Tensor:
        return kernels.delta_rule.DeltaRule(inputs, cu_seqlens, heads, EPS, forks.nodes).forward()

    def backward(
        self, dy: Tensor, heads: DeltaHeads, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> list[Tensor]:
        return kernels.delta_rule.DeltaRule(inputs, cu_seqlens, heads, EPS, forks.nodes).backward(dy)


BACKENDS = (TritonDeltaRule(), TorchDeltaRule())


def backend_for(heads: DeltaHeads, x: Tensor, backend: str) -> TorchDeltaRule:
    return next(own for own in BACKENDS if own.supports(heads, x, backend))


def delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    heads: DeltaHeads,
    cu_seqlens: Tensor,
    backend: str,
    forks: Forks = NO_FORKS,
) -> Tensor:
    with without_autocast(qkv):
        if not is_traced() and (chosen := backend_for(heads, qkv, backend)).is_fused:
            return FusedRecurrence.apply(chosen, heads, cu_seqlens, forks, qkv, a, b, a_log, dt_bias)
        return chunked(heads, cu_seqlens, qkv, a, b, a_log, dt_bias, forks=forks)
