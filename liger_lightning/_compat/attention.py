"""This module calls torch's attention kernels below SDPA, which takes neither segments nor a window.

Tensors are (tokens, heads, size). Each forward returns the output and then what its backward needs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_CAUSAL = 1  # The memory-efficient kernel's name for a mask.


def _as_batch(length: int, *tensors: Tensor) -> list[Tensor]:
    return [x.view(-1, length, *x.shape[1:]).transpose(1, 2) for x in tensors]


def _as_tokens(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def torch_picks_cudnn(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float) -> bool:
    q, k, v = _as_batch(length, q, k, v)
    choice = torch._fused_sdp_choice(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float) -> list[Tensor]:
    out, lse, *_, seed, offset, _ = aten._scaled_dot_product_cudnn_attention.default(
        *_as_batch(length, q, k, v), None, True, 0.0, True, False, scale=scale
    )
    return [_as_tokens(out).contiguous(), lse, seed, offset]


def cudnn_backward(tensors: list[Tensor], saved: Sequence[Tensor], length: int, scale: float) -> list[Tensor]:
    """`tensors` are the output's gradient, q, k, v and the output."""
    grads = aten._scaled_dot_product_cudnn_attention_backward.default(
        *_as_batch(length, *tensors), *saved, None, None, None, length, length, 0.0, True, scale=scale
    )
    return [_as_tokens(grad) for grad in grads]


def _flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, scale: float, window: int | None
) -> list[Tensor]:
    out, *saved, _ = aten._flash_attention_forward.default(
        *(q, k, v, cu_seqlens, cu_seqlens, longest, longest, 0.0, True, False),
        scale=scale,
        **_flash_window(window),
    )
    return [out.contiguous(), *saved]


def flash_backward(
    tensors: list[Tensor],
    saved: Sequence[Tensor],
    cu_seqlens: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> list[Tensor]:
    arguments = (*tensors, saved[0], cu_seqlens, cu_seqlens, longest, longest, 0.0, True, *saved[1:])
    return aten._flash_attention_backward.default(*arguments, scale=scale, **_flash_window(window))


def two_way_flash(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, scale: float) -> Tensor:
    """Returns the output alone, with no causal mask. Autograd has this operator's derivative."""
    arguments = (q, k, v, cu_seqlens, cu_seqlens, longest, longest, 0.0, False, False)
    return aten._flash_attention_forward.default(*arguments, scale=scale)[0]


def efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, scale: float, window: int | None
) -> list[Tensor]:
    """It has no grouped heads."""
    out, lse, seed, offset, *_ = aten._efficient_attention_forward.default(
        *(q[None], k[None], v[None], None, cu_seqlens, cu_seqlens, longest, longest, 0.0, _CAUSAL, True),
        scale=scale,
        window_size=window,
    )
    return [out[0].contiguous(), lse, seed, offset]


def efficient_backward(
    tensors: list[Tensor],
    saved: Sequence[Tensor],
    cu_seqlens: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> list[Tensor]:
    grad_out, q, k, v, out = (x[None] for x in tensors)
    grads = aten._efficient_attention_backward.default(
        *(grad_out, q, k, v, None, out, cu_seqlens, cu_seqlens, longest, longest, saved[0], 0.0, *saved[1:]),
        *(_CAUSAL, False),
        scale=scale,
        window_size=window,
    )
    return [grad[0] for grad in grads[:3]]
