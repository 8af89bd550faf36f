"""This is attention's definition in PyTorch: SDPA on one segment at a time, in memory linear in length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

QUERIES_A_MASK = 256


@dataclass(frozen=True)
class PlainAttention:
    lengths: Sequence[int]
    columns: Tensor | None
    scale: float
    window: int | None
    slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, dtype = q.new_empty(q.shape), torch.promote_types(q.dtype, torch.float32)
        for queries, keys, mask in self._pieces(q, dtype):
            out[queries] = self._attend(
                q[queries].to(dtype), k[keys].to(dtype), v[keys].to(dtype), self.sinks, mask
            )
        return out

    def backward(self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Each piece is run again, so that only one piece's mask is alive at a time."""
        dtype = torch.promote_types(q.dtype, torch.float32)
        grad_q, grad_k, grad_v = q.new_empty(q.shape), *(x.new_zeros(x.shape, dtype=dtype) for x in (k, v))
        sinks = [] if self.sinks is None else [self.sinks]
        grad_sinks = q.new_zeros(q.shape[1], dtype=dtype)
        for queries, keys, mask in self._pieces(q, dtype):
            inputs = [x.detach().to(dtype).requires_grad_() for x in (q[queries], k[keys], v[keys], *sinks)]
            with torch.enable_grad():
                out = self._attend(inputs[0], inputs[1], inputs[2], inputs[3] if sinks else None, mask)
            grads = torch.autograd.grad(out, inputs, grad_out[queries].to(dtype))
            grad_q[queries] = grads[0]
            grad_k[keys] += grads[1]
            grad_v[keys] += grads[2]
            grad_sinks += sum(grads[3:])
        return [grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), *(grad_sinks.to(x.dtype) for x in sinks)]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor | None) -> Tensor:
        group = q.shape[1] // k.shape[1]
        if group > 1:  # With `enable_gqa`, fp32 on a GPU takes the back end that builds all scores.
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        q, k, v = (x.contiguous().transpose(0, 1)[None] for x in (q, k, v))
        if self.softcap is None and sinks is None:
            out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=self.scale)
            return out[0].transpose(0, 1)
        assert mask is not None
        scores = q @ k.mT * self.scale
        scores = (scores if self.softcap is None else self.softcap * torch.tanh(scores / self.softcap)) + mask
        out = torch.softmax(scores, -1) @ v
        if sinks is not None:
            out = out * torch.sigmoid(scores.logsumexp(-1, True) - sinks.to(q.dtype)[:, None, None])
        return out[0].transpose(0, 1)

    def _pieces(self, q: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Yields queries, the keys that they may see, and their additive mask unless it is the causal one."""
        # Otherwise SDPA has no fused kernel, and would build a whole segment's scores.
        fused = q.is_cpu or (q.is_cuda and dtype == torch.float32 and q.shape[2] % 4 == 0)
        is_usual = all(x is None for x in (self.slopes, self.window, self.softcap, self.sinks))
        whole = fused and self.scale > 0 and is_usual
        end = 0
        for length in filter(None, self.lengths):
            start, end = end, end + length
            if whole:
                yield slice(start, end), slice(start, end), None
                continue
            for first in range(start, end, QUERIES_A_MASK):
                last = min(first + QUERIES_A_MASK, end)
                oldest = start if self.window is None else max(start, first - self.window + 1)
                if self.columns is None:
                    places = torch.arange(oldest, last, device=q.device)
                else:
                    places = self.columns[oldest:last]
                mask = self._mask(places[first - oldest :, None] - places, dtype)
                yield slice(first, last), slice(oldest, last), mask

    def _mask(self, distance: Tensor, dtype: torch.dtype) -> Tensor:
        hidden = (
            distance < 0 if self.window is None else (distance < 0) | (distance >= min(self.window, 2**30))
        )
        slopes = distance.new_zeros(1) if self.slopes is None else self.slopes
        return (-slopes.to(dtype)[:, None, None] * distance).masked_fill_(hidden, -math.inf)[None]
