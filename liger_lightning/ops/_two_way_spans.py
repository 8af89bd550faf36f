"""This module runs causal attention in which the tokens of a span, such as an image, all see each other.

Read backwards, the later tokens of a span are a causal segment of their own. So our causal kernel runs twice,
and the two results are weighed by their softmax denominators. Each backward pass takes the joint ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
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
        queries: The places of those tokens, last first.
        segments: They cut `queries` into the spans.
        last_seen: For each token of the run, the place of the last one that it sees.
    """

    queries: Tensor
    segments: Segments
    last_seen: Tensor

    @classmethod
    def of(cls, sees_next: NDArray[np.bool_], device: torch.device) -> "TwoWaySpans":
        """`sees_next` flags each token that is in one span with the next. It must flag some."""
        queries, ends = np.flatnonzero(sees_next)[::-1].copy(), np.flatnonzero(~sees_next)
        last_seen = ends[np.searchsorted(ends, np.arange(len(sees_next)))]
        lengths = tuple(np.unique(last_seen[queries], return_counts=True)[1][::-1].tolist())
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        sent = [send(torch.from_numpy(x), device) for x in (queries, bounds, last_seen)]
        return cls(sent[0], Segments(sent[1], lengths, max(lengths), None, False), sent[2])

    def forward(self, inputs: AttentionInputs, backend: str) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the output, and what `backward` needs."""
        if inputs.scoring.slopes is not None:
            raise ValueError("ALiBi has no bias for a later token.")
        if not _takes_the_kernel(inputs, backend):
            return self._plain(inputs).forward(*inputs[:3]), ()
        (y, lse), (later, later_lse) = _KERNEL.forward(inputs), _KERNEL.forward(self._backwards(inputs))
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
        queries, keys = self.queries, self.queries + 1
        grads = _KERNEL.backward(inputs, dy, y, saved)
        lse = saved[0].index_select(1, queries)
        later = _KERNEL.backward(self._backwards(inputs), dy[queries], y[queries], [lse])
        for grad, places, more in zip(grads, (queries, keys, keys), later, strict=False):
            grad.index_add_(0, places, more)  # No place comes twice, so the order of the sums is fixed.
        return grads

    def _backwards(self, inputs: AttentionInputs) -> AttentionInputs:
        """Pairs each query with the next token's key, so that it sees the rest of its span and not itself."""
        q, k, v, _, scoring = inputs
        keys, scoring = self.queries + 1, scoring._replace(window=None, sinks=None)
        return AttentionInputs(q[self.queries], k[keys], v[keys], self.segments, scoring)

    def _plain(self, inputs: AttentionInputs) -> PlainAttention:
        return _PlainSpans(inputs.segments.lengths, inputs.segments.columns, *inputs.scoring, self.last_seen)


def _takes_the_kernel(inputs: AttentionInputs, backend: str) -> bool:
    q = inputs.q
    can_run = _backend.use_triton(backend, q) and _backend.triton_multiplies(q.device)
    is_faster = q.itemsize == 2 and q.is_cuda
    return can_run and q.shape[2] <= 256 and inputs.scoring.scale > 0 and (is_faster or backend == "triton")


@dataclass(frozen=True)
class _PlainSpans(PlainAttention):
    last_seen: Tensor

    def _pieces(self, q: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
        places = torch.arange(len(q), device=q.device)
        columns = places if self.columns is None else self.columns
        for start, end in pairwise([0, *accumulate(self.lengths)]):
            for first in range(start, end, QUERIES_A_MASK):
                queries, keys = slice(first, min(first + QUERIES_A_MASK, end)), slice(start, end)
                distance = columns[queries, None] - columns[keys]
                is_seen_ahead = (distance < 0) & (places[keys] <= self.last_seen[queries, None])
                yield queries, keys, self._mask(distance.masked_fill(is_seen_ahead, 0), dtype)
