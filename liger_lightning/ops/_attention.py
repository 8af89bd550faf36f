"""Private: causal attention within segments of a flat run of tokens, by the fastest way that is right.

There is no autograd here: the fused block calls both directions itself, with autocast off. q is (tokens,
heads, size), and k and v are (tokens, kv_heads, size). A query sees the keys of its segment up to itself
whose column is less than `window` before its own, with a bias of -slope times that distance. A soft
cap applies to the scaled scores, before the bias.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ._attention_plain import PlainAttention
from ._backend import use_triton

aten = torch.ops.aten

# On Hopper, our kernel beats torch's flash attention at these head sizes, and cuDNN up to this length.
_OURS_BEATS_CUDNN_UP_TO = {64: 2048, 128: 0}

_PLAIN, _OURS, _FLASH, _CUDNN = range(4)
# Backward must go the way forward went, whatever SDPA's settings are by then. Only tensors can be saved, so
# the way is the length of an empty one.
_MARKS = [torch.empty(way, 0, device="cpu") for way in range(4)]


@dataclass(frozen=True)
class Segments:
    """Where the sequences lie in a flat run of tokens."""

    bounds: Tensor  # int32, on the device: n + 1 cumulative offsets, from 0 to the number of tokens.
    lengths: tuple[int, ...]
    longest: int
    columns: Tensor | None  # int32: each token's original column, rising in a segment. None if consecutive.
    steady: bool  # All lengths are equal and the shape recurs, so cuDNN's planning for it will pay.


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    *,
    scale: float,
    window: int | None = None,
    slopes: Tensor | None = None,
    softcap: float | None = None,
    backend: str,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The contiguous output, and the tensors that `attention_backward` needs."""
    _check(q, k, v, segments, window, slopes)
    window = _binding(window, segments)
    way = _choose(q, k, v, segments, scale, window, slopes is not None or softcap is not None, backend)
    if way == _CUDNN:
        out, log_sums, *_, seed, offset, _ = aten._scaled_dot_product_cudnn_attention.default(
            *_as_batch(segments, q, k, v), None, True, 0.0, True, False, scale=scale
        )
        out, saved = _as_tokens(out).contiguous(), [log_sums, seed, offset]
    elif way == _FLASH:
        out, *saved, _ = aten._flash_attention_forward.default(
            q, k, v, *_flash_bounds(segments), 0.0, True, False, scale=scale, **_flash_window(window)
        )
        out = out.contiguous()
    elif way == _OURS:
        out, *saved = _kernels(q, k, v, segments, scale, window, slopes, softcap).forward()
    else:
        plain = PlainAttention(segments.lengths, segments.columns, slopes, window, scale, softcap)
        out, saved = plain.forward(q, k, v), []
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
    scale: float,
    window: int | None = None,
    slopes: Tensor | None = None,
    softcap: float | None = None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, in new tensors. The arguments must be those that forward got."""
    way, window = saved[0].shape[0], _binding(window, segments)
    if way == _CUDNN:
        tensors, length = _as_batch(segments, grad_out.contiguous(), q, k, v, out), segments.longest
        grad_q, grad_k, grad_v = aten._scaled_dot_product_cudnn_attention_backward.default(
            *tensors, *saved[1:], None, None, None, length, length, 0.0, True, scale=scale
        )
        return _as_tokens(grad_q), _as_tokens(grad_k), _as_tokens(grad_v)
    if way == _FLASH:
        arguments = (grad_out, q, k, v, out, saved[1], *_flash_bounds(segments), 0.0, True, *saved[2:])
        return aten._flash_attention_backward.default(*arguments, scale=scale, **_flash_window(window))
    if way == _OURS:
        return _kernels(q, k, v, segments, scale, window, slopes, softcap).backward(grad_out, out, saved[1])
    plain = PlainAttention(segments.lengths, segments.columns, slopes, window, scale, softcap)
    return plain.backward(grad_out, q, k, v)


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


def _binding(window: int | None, segments: Segments) -> int | None:
    """`window`, or None where it hides nothing."""
    return None if window is not None and segments.columns is None and window >= segments.longest else window


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return (
        torch.cuda.get_device_capability(device)
        if device.type == "cuda" and not torch.version.hip
        else (0, 0)
    )


def _choose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    shapes_scores: bool,
    backend: str,
) -> int:
    size, half, capability = q.shape[2], q.itemsize == 2, _capability(q.device)
    has_kernel = use_triton(backend, q)
    if not (q.numel() and scale > 0 and size <= 256):
        return _PLAIN
    has_kernel = has_kernel and (q.is_cpu or capability >= (8, 0))
    beyond_flash = shapes_scores or (window is not None and segments.columns is not None)
    if half and not beyond_flash and _suits_flash(q, k, v, segments, capability):
        tuned = has_kernel and capability[0] == 9 and size in _OURS_BEATS_CUDNN_UP_TO
        if (
            segments.steady
            and not (tuned and segments.longest <= _OURS_BEATS_CUDNN_UP_TO[size])
            and window is None
            and size <= 128
            and _torch_picks_cudnn(q, k, v, segments, scale)
        ):
            return _CUDNN
        return _OURS if tuned else _FLASH
    if has_kernel and ((half and q.is_cuda) or (beyond_flash and backend == "triton")):
        return _OURS
    return _PLAIN


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, capability: tuple[int, int]) -> bool:
    size = q.shape[2]
    return (
        capability >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
        and size % 8 == 0
        # Other cards lack the shared memory for backward.
        and (size <= 192 or capability in ((8, 0), (9, 0)))
        and segments.longest > 1  # A lone query takes a decoding path.
        and len(segments.lengths) < 2**16  # Segments are a dimension of its grid.
        and q.shape[0] * max(q.stride(0), k.stride(0), v.stride(0)) < 2**31
        and all(
            x.stride(2) == 1 and (x.stride(0) | x.stride(1) | int(x.storage_offset())) % 8 == 0
            for x in (q, k, v)
        )
    )


def _torch_picks_cudnn(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> bool:
    q, k, v = _as_batch(segments, q, k, v)
    choice = torch._fused_sdp_choice(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def _as_batch(segments: Segments, *tensors: Tensor) -> list[Tensor]:
    """Views as (batch, heads, length, size)."""
    return [x.view(-1, segments.longest, *x.shape[1:]).transpose(1, 2) for x in tensors]


def _as_tokens(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _flash_bounds(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.bounds, segments.bounds, segments.longest, segments.longest


def _flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def _kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    slopes: Tensor | None,
    softcap: float | None,
) -> Any:
    from ..kernels.attention import Attention

    return Attention(q, k, v, segments.bounds, segments.columns, slopes, window, scale, softcap)
