"""These norms write FP8: by row in the forward pass, and transposed when they are worked out again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import as_rows, ceil_div, launch, power_of_two, program_index
from .activation import empty_rows
from .rounding import magnitude, rounded, scale_for
from .tiles import TILE, grid_of, tile_at


@triton.jit(do_not_specialize=["rows"])
def fp8_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    total_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    exact_ptr: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = program_index(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_stride + column, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + row * residual_stride + column, inside, 0.0).to(tl.float32)
        total = x.to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + row * WIDTH + column, total, inside)
        x = total.to(tl.float32)
    if CENTERED:
        mean = tl.sum(x, 1)[:, None] / WIDTH
        tl.store(rstd_ptr + row * 2 + 1, mean, row < rows)
        x = tl.where(inside, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    tl.store(rstd_ptr + row * 2, rstd, row < rows)
    y = x * rstd * (tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    if exact_ptr is not None:
        tl.store(exact_ptr + row * WIDTH + column, y, inside)
    scale = scale_for(tl.max(magnitude(y), 1)[:, None], True)
    tl.store(scales_ptr + row, scale, row < rows)
    tl.store(values_ptr + row * WIDTH + column, rounded(y, scale), inside)


@triton.jit(do_not_specialize=["rows", "length"])
def fp8_transpose_normed_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    x_stride: tl.tensor,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tile_at(WIDTH, BLOCK, ROWS)
    x = tl.load(x_ptr + row * x_stride + column, (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
    if CENTERED:
        x -= tl.load(rstd_ptr + row * 2 + 1, row < rows, 0.0)
    x *= tl.load(rstd_ptr + row * 2, row < rows, 0.0)
    y = x * (tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET)
    if bias_ptr is not None:
        y = tl.where(row < rows, y + tl.load(bias_ptr + column, column < WIDTH, 0.0).to(tl.float32), 0.0)
    values = rounded(y, tl.load(scales_ptr + row, row < rows, 1.0))
    tl.store(transposed_ptr + column * length * 16 + row, values, (row < length * 16) & (column < WIDTH))


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    offset: float,
    exact: torch.dtype | None,
) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor, Tensor]:
    """Returns what the norm's `forward` does, with the output as `activate` gives it."""
    total = x
    if residual is not None:
        total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
        residual = as_rows(residual)
    x = as_rows(x)
    (rows, width), outputs = x.shape, empty_rows(x, x.shape[1], exact)
    rstd, block = x.new_empty((rows, 2), dtype=torch.float32), power_of_two(width)
    tile = {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 2048 // block)}
    launch(
        fp8_norm_kernel,
        (ceil_div(rows, tile["ROWS"]),),
        *(x, residual, weight.contiguous(), None if bias is None else bias.contiguous()),
        *(None if residual is None else total, rstd, *outputs),
        *(rows, x.stride(0), 0 if residual is None else residual.stride(0), eps),
        CENTERED=centered,
        OFFSET=offset,
        num_warps=min(16, max(4, block // 512)),
        **tile,
    )
    return outputs, total, rstd


def transpose_normed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rstd: Tensor,
    centered: bool,
    offset: float,
    scales: Tensor,
    transposed: Tensor,
) -> None:
    """Does what `transpose` does to a norm's output, which is worked out again on the way."""
    x = as_rows(x)
    (rows, width), length = x.shape, transposed.shape[1]
    launch(
        fp8_transpose_normed_kernel,
        grid_of(length, width, TILE),
        *(x, weight.contiguous(), None if bias is None else bias.contiguous(), rstd, scales, transposed),
        *(rows, length // 16, x.stride(0)),
        CENTERED=centered,
        OFFSET=offset,
        WIDTH=width,
        **TILE,
    )
