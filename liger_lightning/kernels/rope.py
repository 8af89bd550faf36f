"""This kernel applies rotary position embedding to q and k in one launch, one program a token.

With the rotary part of a head, and cos and sin, each split in halves 1 and 2:

    forward:   y1 = x1 * cos1 - x2 * sin1        y2 = x2 * cos2 + x1 * sin2
    backward:  the same, with (sin1, sin2) replaced by (-sin2, -sin1)

With INTERLEAVED, x1 and x2 are a head's even and odd columns. cos and sin still come in halves.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from .launch import dense_last, launch, power_of_two, program_index


@triton.jit
def _rotate(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_head_stride: tl.tensor,
    y_head_stride: tl.tensor,
    cos1: tl.tensor,
    cos2: tl.tensor,
    sin1: tl.tensor,
    sin2: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    REST: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    head = tl.arange(0, HEAD_BLOCK)[:, None].to(tl.int64)
    x_ptr += head * x_head_stride
    y_ptr += head * y_head_stride
    if INTERLEAVED:
        both = tl.arange(0, 2 * HALF_BLOCK)[None, :]
        live = (head < HEADS) & (both < 2 * HALF)
        x = tl.load(x_ptr + both, live, 0.0).to(tl.float32)
        x1, x2 = tl.split(tl.reshape(x, (HEAD_BLOCK, HALF_BLOCK, 2)))
        y = tl.join(x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2)
        tl.store(y_ptr + both, tl.reshape(y, (HEAD_BLOCK, 2 * HALF_BLOCK)), live)
    else:
        column = tl.arange(0, HALF_BLOCK)[None, :]
        inside = (head < HEADS) & (column < HALF)
        x1 = tl.load(x_ptr + column, inside, 0.0).to(tl.float32)
        x2 = tl.load(x_ptr + HALF + column, inside, 0.0).to(tl.float32)
        tl.store(y_ptr + column, x1 * cos1 - x2 * sin1, inside)
        tl.store(y_ptr + HALF + column, x2 * cos2 + x1 * sin2, inside)
    if REST > 0:
        rest = tl.arange(0, REST_BLOCK)[None, :]
        kept = (head < HEADS) & (rest < REST)
        tl.store(y_ptr + 2 * HALF + rest, tl.load(x_ptr + 2 * HALF + rest, kept), kept)


@triton.jit(do_not_specialize=["length", "table_rows"])
def rope_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    places_ptr: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    q_batch_stride: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    q_out_stride: tl.tensor,
    k_out_stride: tl.tensor,
    BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    Q_HEADS: tl.constexpr,
    Q_BLOCK: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    REST: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    token = program_index(0)
    batch = (tl.program_id(0) // length).to(tl.int64)
    step = token - batch * length
    place = tl.program_id(0)
    if places_ptr is not None:
        place = tl.load(places_ptr + token).to(tl.int32)
    column = tl.arange(0, HALF_BLOCK)[None, :]
    # A table shared by the batch has only `length` rows, so places wrap round.
    angle = (place % table_rows).to(tl.int64) * (2 * HALF) + column
    cos1 = tl.load(cos_ptr + angle, column < HALF, 0.0).to(tl.float32)
    cos2 = tl.load(cos_ptr + angle + HALF, column < HALF, 0.0).to(tl.float32)
    sin1 = tl.load(sin_ptr + angle, column < HALF, 0.0).to(tl.float32)
    sin2 = tl.load(sin_ptr + angle + HALF, column < HALF, 0.0).to(tl.float32)
    if BACKWARD:
        sin1, sin2 = -sin2, -sin1
    size: tl.constexpr = 2 * HALF + REST
    q_ptr += batch * q_batch_stride + step * q_token_stride
    k_ptr += batch * k_batch_stride + step * k_token_stride
    q_out_ptr += token * q_out_stride
    k_out_ptr += token * k_out_stride
    # fmt: off
    _rotate(q_ptr, q_out_ptr, q_head_stride, size, cos1, cos2, sin1, sin2,
            INTERLEAVED, Q_HEADS, Q_BLOCK, HALF, HALF_BLOCK, REST, REST_BLOCK)
    _rotate(k_ptr, k_out_ptr, k_head_stride, size, cos1, cos2, sin1, sin2,
            INTERLEAVED, K_HEADS, K_BLOCK, HALF, HALF_BLOCK, REST, REST_BLOCK)
    # fmt: on


@cache
def _tile(q_heads: int, k_heads: int, half: int, rest: int) -> dict[str, int]:
    sizes = {"Q_HEADS": q_heads, "K_HEADS": k_heads, "HALF": half, "REST": rest}
    blocks = zip(
        ("Q_BLOCK", "K_BLOCK", "HALF_BLOCK", "REST_BLOCK"), map(power_of_two, sizes.values()), strict=True
    )
    return sizes | dict(blocks)


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    backward: bool,
    interleaved: bool,
    places: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, (batch, length, heads, size) or (tokens, heads, size), into new contiguous tensors.

    `places` gives each token's row in the flattened cos and sin, where that is not its own index.
    `out` takes the results instead: (tokens, heads, size), with each token's heads adjacent.
    """
    q, k = dense_last(q), dense_last(k)
    q_out, k_out = out or (q.new_empty(q.shape), k.new_empty(k.shape))
    (batch, length, q_heads, size), k_heads = (1, *q.shape)[-4:], k.shape[-2]
    half, rest = cos.shape[-1] // 2, size - cos.shape[-1]
    launch(
        rope_kernel,
        (batch * length,),
        *(q, k, q_out, k_out, cos.contiguous(), sin.contiguous()),
        *(places, length, cos.shape[0] * cos.shape[1]),
        *(*(0, *q.stride())[-4:-1], *(0, *k.stride())[-4:-1]),
        *(q_out.stride(-3), k_out.stride(-3)),
        BACKWARD=backward,
        INTERLEAVED=interleaved,
        **_tile(q_heads, k_heads, half, rest),
    )
    return q_out, k_out
