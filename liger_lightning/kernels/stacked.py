"""These kernels finish the outputs of stacked projections, for sampling. Neither has a backward pass.

One adds the adapters' terms. The other takes the RMSNorm of each head of q and k, and then rotates it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, dense_last, launch, power_of_two, program_index

_TILE = 64, 64  # A program adds the adapters' terms to so many rows and columns.


@triton.jit(do_not_specialize=["rows"])
def _add_adapters_kernel(
    wide: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = program_index(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = program_index(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    base = tl.load(wide + row * STRIDE + column, inside, 0.0)
    if bias is not None:
        base += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    terms = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, RANK, STEP):
        at = first + tl.arange(0, STEP)
        inner = tl.load(wide + row * STRIDE + WIDTH + at[None, :], (row < rows) & (at[None, :] < RANK), 0.0)
        own = tl.load(b + column * RANK + at[:, None], (column < WIDTH) & (at[:, None] < RANK), 0.0)
        terms = tl.dot(inner.to(own.dtype), own, terms, input_precision="ieee")
    tl.store(out + row * WIDTH + column, base + scale * terms, inside)


def add_adapters(wide: Tensor, b: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Returns what `_add_adapters` in `generation/stacked.py` does. `wide` is in fp32, and b contiguous."""
    rows, (width, rank) = wide.shape[0], b.shape
    out = b.new_empty((rows, width))
    launch(
        _add_adapters_kernel,
        (ceil_div(rows, _TILE[0]) * ceil_div(width, _TILE[1]),),
        *(wide, b, bias, out, rows, float(scale), wide.stride(0), width, rank, *_TILE),
        min(max(power_of_two(rank), 16), 64),
        num_stages=1,
    )
    return out


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    partners: tl.tensor,
    OFFSET: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    heads, dims = tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (heads < HEADS) & (dims < SIZE)
    own = tl.load(x + heads * HEAD_STRIDE + dims, live, 0.0).to(tl.float32)
    other = tl.load(x + heads * HEAD_STRIDE + partners, live, 0.0).to(tl.float32)
    cos *= tl.load(weight + dims, dims < SIZE, 0.0).to(tl.float32) + OFFSET
    sin *= tl.load(weight + partners, dims < SIZE, 0.0).to(tl.float32) + OFFSET
    rstd = tl.rsqrt(tl.sum(own * own, 1)[:, None] / SIZE + eps)
    tl.store(out + heads * SIZE + dims, (own * cos + other * sin) * rstd, live)


@triton.jit(do_not_specialize=["table_rows"])
def _normed_rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    places: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    Q_ROW: tl.constexpr,
    Q_HEAD: tl.constexpr,
    Q_HEADS: tl.constexpr,
    Q_BLOCK: tl.constexpr,
    K_ROW: tl.constexpr,
    K_HEAD: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, dims = program_index(0), tl.arange(0, WIDTH)[None, :]
    place = token if places is None else tl.load(places + token).to(tl.int64)
    if INTERLEAVED:
        is_second, partners, angles = dims % 2 == 1, dims ^ 1, dims // 2 + dims % 2 * HALF
    else:
        is_second, partners, angles = dims >= HALF, (dims + HALF) % (2 * HALF), dims
    turns, angles = dims < 2 * HALF, place % table_rows * (2 * HALF) + angles
    partners = tl.where(turns, partners, dims)
    cosines = tl.where(turns, tl.load(cos + angles, turns, 0.0).to(tl.float32), 1.0)
    sines = tl.load(sin + angles, turns, 0.0).to(tl.float32) * tl.where(is_second, 1.0, -1.0)
    # fmt: off
    _norm_and_rotate(q + token * Q_ROW, q_out + token * (Q_HEADS * SIZE), q_weight, eps, cosines, sines,
                     partners, OFFSET, Q_HEAD, Q_HEADS, Q_BLOCK, SIZE, WIDTH)
    _norm_and_rotate(k + token * K_ROW, k_out + token * (K_HEADS * SIZE), k_weight, eps, cosines, sines,
                     partners, OFFSET, K_HEAD, K_HEADS, K_BLOCK, SIZE, WIDTH)
    # fmt: on


def normed_rope(
    q: Tensor,
    k: Tensor,
    weights: list[Tensor],
    eps: float,
    offset: float,
    cos: Tensor,
    sin: Tensor,
    places: Tensor | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """q and k are (tokens, heads, size). `weights` are their norms'. The tables are as `rope.py` has them."""
    q, k, (tokens, heads, size) = dense_last(q), dense_last(k), q.shape
    outs = q.new_empty(q.shape), k.new_empty(k.shape)
    launch(
        _normed_rope_kernel,
        (tokens,),
        *(q, k, *outs, *map(torch.Tensor.contiguous, (*weights, cos, sin))),
        *(places, cos.shape[0] * cos.shape[1], float(eps), offset, interleaved),
        *(*q.stride()[:2], heads, power_of_two(heads), *k.stride()[:2], k.shape[1], power_of_two(k.shape[1])),
        *(cos.shape[-1] // 2, size, power_of_two(size)),
        num_warps=4 if heads * size <= 2048 else 8,
    )
    return outs
