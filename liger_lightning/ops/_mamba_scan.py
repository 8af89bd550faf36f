"""This module holds Mamba-2's scan, whose state starts from zero in each segment, or from its parent's.

    step = clamp(softplus(dt + dt_bias))
    S = S * exp(-exp(a_log) * step) + outer(step * x, B)        y = S @ C + skip * x

A row of `xbc` has all heads of x, all groups of B, and then of C. `dt` is (tokens, heads), and `a_log`,
`dt_bias` and `skip` have a value for each head. The result has the heads side by side.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from . import _backend
from ._autograd import pull_back
from ._backend import Implementation, OnTriton, fused_backend, use_triton
from ._chunks import Chunks
from ._forks import NO_FORKS, Forks
from ._precision import widened, without_autocast
from ._recurrence import FusedRecurrence


class MambaHeads(NamedTuple):
    """Each group of B and C serves a run of neighbouring heads."""

    heads: int
    size: int
    groups: int
    state_size: int

    @property
    def widths(self) -> list[int]:
        """Returns the widths of x, B and C."""
        return [self.heads * self.size, *[self.groups * self.state_size] * 2]


class ScanSettings(NamedTuple):
    heads: MambaHeads
    limits: tuple[float, float] = (0.0, math.inf)  # Of a step.


def definition(
    settings: ScanSettings,
    cu_seqlens: Tensor,
    xbc: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    *,
    forks: Forks = NO_FORKS,
) -> Tensor:
    """Runs the kernels' equations in PyTorch."""
    heads, chunks = settings.heads, Chunks.of(cu_seqlens, len(xbc), forks)
    x, b, c = widened(xbc).split_with_sizes(heads.widths, 1)
    x = torch.unflatten(x, 1, (heads.heads, heads.size))
    b, c = (chunks.cut(torch.unflatten(part, 1, (heads.groups, heads.state_size))) for part in (b, c))
    steps = F.softplus(dt.to(x.dtype) + dt_bias.to(x.dtype)).clamp(*settings.limits)[..., None]
    logs, values = chunks.cut(-a_log.to(x.dtype).exp()[:, None] * steps), chunks.cut(x * steps)
    between, from_start = chunks.decays_between(logs), logs.cumsum(2).exp()
    y = (between * (c @ b.mT).repeat_interleave(heads.heads // heads.groups, 1)) @ values
    if chunks.carries_states:
        y = y + from_start * _read_states(
            chunks, values * between[:, :, -1, :, None], b, c, from_start[:, :, -1]
        )
    return (chunks.joined(y) + skip.to(x.dtype)[:, None] * x).flatten(1).to(xbc.dtype)


def _read_states(chunks: Chunks, values: Tensor, b: Tensor, c: Tensor, decays: Tensor) -> Tensor:
    """Returns what each token reads from the state that enters its chunk. `decays` are over whole chunks."""
    (count, heads, tokens, size), groups = values.shape, b.shape[1]
    # A group's heads lie side by side, so that one product serves them all: (groups, heads * size, state).
    written = values.mT.reshape(count, groups, -1, tokens)
    fades = decays.expand(-1, -1, size).reshape(count, groups, -1, 1)
    state, reads = values.new_zeros(()), [torch.zeros_like(written[0])]
    each = (fades[:-1], written[:-1], b[:-1], c[1:])  # Of a chunk, and of the next.
    kept: dict[int, Tensor] = {}
    for chunk, (fade, writes, places, asks) in enumerate(zip(*map(Tensor.unbind, each), strict=True), 1):
        state = chunks.entering(chunk, torch.baddbmm(fade * state, writes, places), kept)
        reads.append(state @ asks.mT)
    return torch.stack(reads).reshape(count, heads, size, tokens).mT


class TorchScan(Implementation):
    """`inputs` are xbc, dt, `a_log`, `dt_bias` and `skip`."""

    def forward(
        self, settings: ScanSettings, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> Tensor:
        return definition(settings, cu_seqlens, *inputs, forks=forks)

    def backward(
        self, dy: Tensor, settings: ScanSettings, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> list[Tensor]:
        return pull_back(partial(definition, settings, cu_seqlens, forks=forks), dy, *inputs)[1:]


class TritonScan(OnTriton, TorchScan):
    def supports(self, x: Tensor, backend: str) -> bool:
        return use_triton(backend, x) and _backend.triton_multiplies(x.device)

    def forward(
        self, settings: ScanSettings, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> Tensor:
        return kernels.mamba.Scan(inputs, cu_seqlens, *settings, forks.nodes).forward()

    def backward(
        self, dy: Tensor, settings: ScanSettings, cu_seqlens: Tensor, inputs: Sequence[Tensor], forks: Forks
    ) -> list[Tensor]:
        return kernels.mamba.Scan(inputs, cu_seqlens, *settings, forks.nodes).backward(dy)


BACKENDS = (TritonScan(), TorchScan())


def scan(
    settings: ScanSettings,
    cu_seqlens: Tensor,
    backend: str,
    xbc: Tensor,
    *others: Tensor,
    forks: Forks = NO_FORKS,
) -> Tensor:
    """Returns the scan's output. `others` are dt, `a_log`, `dt_bias` and `skip`."""
    with without_autocast(xbc):
        if fused := fused_backend(BACKENDS, xbc, backend):
            return FusedRecurrence.apply(fused, settings, cu_seqlens, forks, xbc, *others)
        return definition(settings, cu_seqlens, xbc, *others, forks=forks)
