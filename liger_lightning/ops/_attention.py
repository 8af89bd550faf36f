"""Private: causal attention within segments of a flat run of tokens, by the fastest way that is right.

There is no autograd here: the fused block calls both directions itself, with autocast off. q is (tokens,
heads, size), and k and v are (tokens, kv_heads, size). A query sees the keys of its segment up to itself
whose column is less than `window` before its own, with a bias of -slope times that distance. A soft
cap applies to the scaled scores, before the bias.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from .._compat import attention as built_in
from . import _backend
from ._attention_plain import PlainAttention
from ._backend import use_triton

# On Hopper, our kernel beats torch's flash attention at these head sizes, and cuDNN up to this length.
_OURS_BEATS_CUDNN_UP_TO = {64: 2048, 128: 0}

_PLAIN, _OURS, _FLASH, _CUDNN, _EFFICIENT = range(5)
# Backward must go the way forward went, whatever SDPA's settings are by then. Only tensors can be saved, so
# the way is the length of an empty one.
_MARKS = [torch.empty(way, 0, device="cpu") for way in range(5)]


@dataclass(frozen=True)
class Segments:
    """Where the sequences lie in a flat run of tokens."""

    cu_seqlens: Tensor  # int32, on the device: n + 1 cumulative offsets, from 0 to the number of tokens.
    lengths: tuple[int, ...]
    longest: int
    columns: Tensor | None  # int32: each token's original column, rising in a segment. None if consecutive.
    steady: bool  # All lengths are equal and the shape recurs, so cuDNN's planning for it will pay.
    # A CUDA graph will replay the work with other `cu_seqlens`, some of them empty. Only the sum of `lengths`
    # is then true, and `longest` is a bound.
    replayed: bool = False


class Scoring(NamedTuple):
    """How a query and a key make a score. `sinks` is one more score for each head, whose value is zero."""

    scale: float
    window: int | None = None
    slopes: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, *, backend: str, **options: Any
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The contiguous output, and the tensors that `attention_backward` needs. `options` are `Scoring`'s."""
    scoring = Scoring(**options)
    _check(q, k, v, segments, scoring.window, scoring.slopes)
    scoring = _binding(scoring, segments)
    way, lengths = _choose(q, k, v, segments, scoring, backend), (segments.cu_seqlens, segments.longest)
    if way == _PLAIN and segments.replayed:
        raise RuntimeError("this attention has no kernel that reads its boundaries on the device")
    if way == _CUDNN:
        out, *saved = built_in.cudnn_forward(q, k, v, segments.longest, scoring.scale)
    elif way == _FLASH:
        out, *saved = built_in.flash_forward(q, k, v, *lengths, *scoring[:2])
    elif way == _EFFICIENT:
        out, *saved = built_in.efficient_forward(
            q, _ungrouped(k, q), _ungrouped(v, q), *lengths, *scoring[:2]
        )
    elif way == _OURS:
        out, *saved = _kernels(q, k, v, segments, scoring).forward()
    else:
        out, saved = PlainAttention(segments.lengths, segments.columns, *scoring).forward(q, k, v), []
    return out, (_MARKS[way], *saved)


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    saved: tuple[Tensor, ...],
    segments: Segments,
    *,
    backend: str,
    **options: Any,
) -> list[Tensor]:
    """The gradients of q, k, v and any sinks, in new tensors. The arguments must be forward's."""
    way, scoring = saved[0].shape[0], _binding(Scoring(**options), segments)
    lengths = segments.cu_seqlens, segments.longest
    if way == _CUDNN:
        tensors = [grad_out.contiguous(), q, k, v, out]
        return built_in.cudnn_backward(tensors, saved[1:], segments.longest, scoring.scale)
    if way == _FLASH:
        return built_in.flash_backward([grad_out, q, k, v, out], saved[1:], *lengths, *scoring[:2])
    if way == _EFFICIENT:
        tensors = [grad_out.contiguous(), q, _ungrouped(k, q), _ungrouped(v, q), out]
        grad_q, *grads = built_in.efficient_backward(tensors, saved[1:], *lengths, *scoring[:2])
        return [grad_q, *(grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in grads)]
    if way == _OURS:
        return _kernels(q, k, v, segments, scoring).backward(grad_out, out, saved[1])
    return PlainAttention(segments.lengths, segments.columns, *scoring).backward(grad_out, q, k, v)


def _ungrouped(x: Tensor, q: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1).flatten(1, 2).contiguous()


def _check(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, slopes: Tensor | None
) -> None:
    tokens, heads, size = q.shape
    if not (k.shape == v.shape == (tokens, k.shape[1], size) and heads % k.shape[1] == 0):
        raise ValueError(f"Attention got q, k and v of shapes {q.shape}, {k.shape} and {v.shape}.")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"Attention got q, k and v as {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one.")
    if sum(segments.lengths) != tokens:
        raise ValueError(f"Attention got {tokens} tokens, but segments of {sum(segments.lengths)} in all.")
    if window is not None and window < 1:
        raise ValueError(f"window={window} must be 1 or more.")
    if slopes is not None and (slopes.shape != (heads,) or slopes.dtype != torch.float32):
        raise ValueError(f"slopes must be {heads} float32 values, not {slopes.shape} of {slopes.dtype}.")


def _binding(scoring: Scoring, segments: Segments) -> Scoring:
    """Without a window that hides nothing."""
    idle = scoring.window is not None and segments.columns is None and scoring.window >= segments.longest
    return scoring._replace(window=None) if idle else scoring


def _choose(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring, backend: str) -> int:
    size, half, capability, window = (
        q.shape[2],
        q.itemsize == 2,
        _backend.capability(q.device),
        scoring.window,
    )
    has_kernel = use_triton(backend, q)
    if not (q.numel() and scoring.scale > 0):
        return _PLAIN
    has_kernel = has_kernel and size <= 256 and _backend.triton_multiplies(q.device)
    shapes_scores = not (scoring.slopes is scoring.softcap is scoring.sinks is None)
    beyond_flash = shapes_scores or (window is not None and segments.columns is not None)
    if half and not beyond_flash and _suits_flash(q, k, v, segments, capability):
        tuned = has_kernel and capability[0] == 9 and size in _OURS_BEATS_CUDNN_UP_TO
        if (
            segments.steady
            and not (tuned and segments.longest <= _OURS_BEATS_CUDNN_UP_TO[size])
            and window is None
            and size <= 128
            and built_in.torch_picks_cudnn(q, k, v, segments.longest, scoring.scale)
        ):
            return _CUDNN
        return _OURS if tuned else _FLASH
    if has_kernel and ((half and q.is_cuda) or (beyond_flash and backend == "triton") or segments.replayed):
        return _OURS
    if segments.replayed:
        return _PLAIN
    has_dtype = capability >= (8, 0) or (capability > (0, 0) and q.dtype == torch.float16)
    if half and has_dtype and not beyond_flash and _is_aligned(q, segments):
        return _EFFICIENT
    return _PLAIN


def _is_aligned(x: Tensor, segments: Segments) -> bool:
    (tokens, _, size), (row, head, column) = x.shape, x.stride()
    return (
        column == 1
        and (size | row | head | int(x.storage_offset())) % 8 == 0
        and tokens * row < 2**31
        and len(segments.lengths) < 2**16  # Segments are a dimension of torch's grids.
    )


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, capability: tuple[int, int]) -> bool:
    return (
        capability >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
        # Other cards lack the shared memory for backward.
        and q.shape[2] <= (256 if capability in ((8, 0), (9, 0)) else 192)
        and segments.longest > 1  # A lone query takes a decoding path.
        and all(_is_aligned(x, segments) for x in (q, k, v))
    )


def _kernels(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring) -> Any:
    return kernels.attention.Attention(q, k, v, segments.cu_seqlens, segments.columns, *scoring)
