"""This module holds a layer's attention settings, and attention within segments as an autograd function."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._attention import AttentionInputs, Scoring, Segments, attention_backward, attention_forward
from ._autograd import Context, FusedFunction, Gradients
from ._cached_attention import cached_attention
from ._precision import matmul_dtype, without_autocast
from ._shared_attention import shared_backward, shared_forward
from ._two_way_spans import TwoWaySpans


@cache
def _on_device(slopes: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(slopes, dtype=torch.float32, device=device)


class Heads(NamedTuple):
    size: int
    q_width: int
    scale: float
    clip: float | None = None
    window: int | None = None
    slopes: tuple[float, ...] | None = None
    softcap: float | None = None
    by_head: bool = False  # One projection makes each head's q, k and v in turn.
    gated: bool = False  # q's projection makes each head's q, and then a gate for its output.
    spans: TwoWaySpans | None = None  # In this call, these tokens see later ones too.

    def split(self, parts: list[Tensor]) -> list[Tensor]:
        """Returns q, k, v and any gate as (..., heads, size), from the outputs of one to three projections.

        Where there are two, the second makes both k and v.
        """
        if self.clip is not None:
            parts = [part.clamp(-self.clip, self.clip) for part in parts]
        if self.by_head:
            return list(parts[0].unflatten(-1, (-1, 3, self.size)).unbind(-2))
        if len(parts) == 1:
            kv_width = (parts[0].shape[-1] - self.q_width) // 2
            parts = list(parts[0].split_with_sizes([self.q_width, kv_width, kv_width], -1))
        elif len(parts) == 2:
            parts = [*parts, parts[1]]
        q, k, v = (torch.unflatten(part, -1, (part.shape[-1] // self.size, self.size)) for part in parts)
        return [q[..., ::2, :], k, v, q[..., 1::2, :]] if self.gated else [q, k, v]

    def join(self, grads: tuple[Tensor, ...], projections: int) -> list[Tensor]:
        """Returns the projections' gradients, from those of what `split` gave."""
        if self.gated:
            grads = (torch.stack((grads[0], grads[3]), 2), *grads[1:3])
        if projections == 3:
            return [grad.flatten(1) for grad in grads]
        if projections == 2:
            return [grads[0].flatten(1), (grads[1] + grads[2]).flatten(1)]
        return [(torch.stack(grads, 2) if self.by_head else torch.cat(grads, 1)).flatten(1)]

    def _scoring(self, q: Tensor, sinks: Tensor | None) -> Scoring:
        slopes = None if self.slopes is None else _on_device(self.slopes, q.device)
        return Scoring(self.scale, self.window, slopes, self.softcap, sinks)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, segments: Segments, backend: str
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.spans is not None:
            return self.spans.forward(AttentionInputs(q, k, v, segments, self._scoring(q, sinks)), backend)
        if segments.cache is not None:
            return cached_attention(q, k, v, segments, self._scoring(q, sinks), backend), ()
        if segments.shares is not None:
            return shared_forward(q, k, v, segments.shares, self._scoring(q, sinks), backend)
        return attention_forward(q, k, v, segments, self._scoring(q, sinks), backend)

    def backward(
        self,
        dy: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        y: Tensor,
        saved: Sequence[Tensor],
        segments: Segments,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        scoring = self._scoring(q, sinks)
        if self.spans is not None:
            dq, dk, dv, *dsinks = self.spans.backward(
                AttentionInputs(q, k, v, segments, scoring), dy, y, saved
            )
        elif segments.shares is not None:
            dq, dk, dv, *dsinks = shared_backward(dy, q, k, v, y, saved, segments.shares, scoring)
        else:
            dq, dk, dv, *dsinks = attention_backward(dy, q, k, v, y, saved, segments, scoring)
        return dq, dk, dv, dsinks[0] if dsinks else None


class _Attend(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        heads: Heads,
        segments: Segments,
        backend: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        y, saved = heads.forward(q, k, v, sinks, segments, backend)
        ctx.save_for_backward(q, k, v, sinks, y, *saved)
        ctx.settings = heads, segments
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        (q, k, v, sinks, y, *saved), (heads, segments) = ctx.saved_tensors, ctx.settings
        with without_autocast(dy):
            grads = heads.backward(dy.contiguous(), q, k, v, sinks, y, saved, segments)
        return None, None, None, *grads


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Heads,
    segments: Segments,
    backend: str,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns causal attention of (tokens, heads, size) tensors, in the dtype that SDPA would use.

    Values may have another size than keys, as in latent attention. The narrower side is filled with zeros.
    """
    dtype, size, value_size = matmul_dtype(v), max(k.shape[2], v.shape[2]), v.shape[2]
    q, k, v = (
        x.to(dtype) if x.shape[2] == size else F.pad(x.to(dtype), (0, size - x.shape[2])) for x in (q, k, v)
    )
    with without_autocast(q):
        y = _Attend.apply(heads, segments, backend, q, k, v, sinks)
    return y if value_size == size else y[..., :value_size]
