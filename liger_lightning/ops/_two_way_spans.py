"""This module runs causal attention in which the tokens of a span, such as an image, all see each other.

Read backwards, the later tokens of a span are a causal segment of their own. So our causal kernel runs twice,
and the two results are weighed by their softmax denominators. Each backward pass takes the joint ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from .._compat.transfers import send
from . import _backend
from ._attention import AttentionInputs, Segments, TritonAttention
from ._attention_plain import QUERIES_A_MASK, PlainAttention

_KERNEL = TritonAttention()


@dataclass(frozen=True, eq=False)
class TwoWaySpans:
    """It says which tokens of a flat run also see later ones.

    Attributes:
        sees_next: For each token, whether it is in one span with the next.
        queries: The places of those tokens, last first. In a replay, the other tokens' places follow.
        segments: They cut `queries` into the spans.
    """

    sees_next: Tensor
    queries: Tensor
    segments: Segments

    @classmethod
    def of(cls, sees_next: NDArray[np.bool_], device: torch.device) -> "TwoWaySpans":
        """Works the tables out on the host. There must be a span."""
        queries = np.flatnonzero(sees_next)[::-1].copy()
        bounds = np.r_[0, np.flatnonzero(np.diff(queries) < -1) + 1, len(queries)].astype(np.int32)
        lengths = tuple(np.diff(bounds).tolist())
        sent = [send(torch.from_numpy(x), device) for x in (sees_next, queries, bounds)]
        return cls(sent[0], sent[1], Segments(sent[2], lengths, max(lengths), None, False))

    @classmethod
    def replayed(cls, sees_next: Tensor, most: int) -> "TwoWaySpans":
        """Works the tables out on the device, in shapes that serve any run with up to `most` spans."""
        tokens, sees_next = len(sees_next), F.pad(sees_next[:-1], (0, 1))
        flags = sees_next.flip(0)
        numbers, order = torch.where(flags, (flags & ~flags.roll(1)).cumsum(0) - 1, most).sort(stable=True)
        bounds = torch.searchsorted(numbers, torch.arange(most + 1, device=flags.device), out_int32=True)
        return cls(sees_next, tokens - 1 - order, Segments(bounds, (tokens,), tokens, None, False, True))

    def forward(self, inputs: AttentionInputs, backend: str) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the output, and what `backward` needs."""
        if inputs.scoring.slopes is not None:
            raise ValueError("ALiBi has no bias for a later token.")
        if not (self.segments.replayed or _takes_the_kernel(inputs, backend)):
            return self._plain(inputs).forward(*inputs[:3]), ()
        (y, lse), (later, later_lse) = _KERNEL.forward(inputs), _KERNEL.forward(self._backwards(inputs))
        later, later_lse = self._in_spans(later, 0), self._in_spans(later_lse.T, -math.inf).T
        joint = torch.logaddexp2(lse[:, self.queries], later_lse)
        share = torch.exp2(later_lse - joint).T[..., None]
        y[self.queries] = torch.lerp(y[self.queries].float(), later.float(), share).to(y.dtype)
        lse[:, self.queries] = joint
        return y, (lse,)

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        """Returns the gradients of q, k, v and any sinks."""
        if not saved:
            return self._plain(inputs).backward(dy, *inputs[:3])
        queries, keys = self.queries, self._keys
        grads = _KERNEL.backward(inputs, dy, y, saved)
        lse = saved[0].index_select(1, queries)
        later = _KERNEL.backward(self._backwards(inputs), dy[queries], y[queries], [lse])
        for grad, places, more in zip(grads, (queries, keys, keys), later, strict=False):
            grad[places] += self._in_spans(more, 0)
        return grads

    @property
    def _keys(self) -> Tensor:
        return (self.queries + 1) % len(self.sees_next)

    def _in_spans(self, x: Tensor, blank: float) -> Tensor:
        """Blanks the rows of a replay that lie in no span, which the kernel has not written."""
        if not self.segments.replayed:
            return x
        return torch.where(self.sees_next[self.queries].view(-1, *[1] * (x.ndim - 1)), x, blank)

    def _backwards(self, inputs: AttentionInputs) -> AttentionInputs:
        """Pairs each query with the next token's key, so that it sees the rest of its span and not itself."""
        q, k, v, _, scoring = inputs
        keys, scoring = self._keys, scoring._replace(window=None, sinks=None)
        return AttentionInputs(q[self.queries], k[keys], v[keys], self.segments, scoring)

    def _plain(self, inputs: AttentionInputs) -> PlainAttention:
        return _PlainSpans(inputs.segments.lengths, inputs.segments.columns, *inputs.scoring, self.sees_next)


def _takes_the_kernel(inputs: AttentionInputs, backend: str) -> bool:
    q = inputs.q
    can_run = _backend.use_triton(backend, q) and _backend.triton_multiplies(q.device)
    is_faster = q.itemsize == 2 and q.is_cuda
    return can_run and q.shape[2] <= 256 and inputs.scoring.scale > 0 and (is_faster or backend == "triton")


@dataclass(frozen=True)
class _PlainSpans(PlainAttention):
    sees_next: Tensor

    def _pieces(self, q: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
        columns = torch.arange(len(q), device=q.device) if self.columns is None else self.columns
        spans = (~self.sees_next.roll(1)).cumsum(0)
        for start, end in pairwise([0, *accumulate(self.lengths)]):
            for first in range(start, end, QUERIES_A_MASK):
                queries, keys = slice(first, min(first + QUERIES_A_MASK, end)), slice(start, end)
                distance = columns[queries, None] - columns[keys]
                is_seen_ahead = (distance < 0) & (spans[queries, None] == spans[keys])
                yield queries, keys, self._mask(distance.masked_fill(is_seen_ahead, 0), dtype)
