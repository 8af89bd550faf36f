"""These kernels compute RMSNorm and LayerNorm, which differ only in whether a row is centred first.

    unit = (x - mean) * rstd                y = unit * (offset + weight) + bias
    g = dy * (offset + weight)              dx = rstd * (g - mean(g) - unit * mean(g * unit))

RMSNorm leaves out `mean` and `mean(g)`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .fp8.rounding import magnitude, rounded, scale_for
from .launch import as_rows, ceil_div, dense_like, launch, multiprocessors, power_of_two, program_index


@triton.jit(do_not_specialize=["rows"])
def norm_forward_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    total_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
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
        # Normalise the rounded sum: that is what the backward pass will read.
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
    tl.store(y_ptr + row * WIDTH + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dx_copy_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    y_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    rows: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    skip_stride: tl.tensor,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    # A few programs walk all the rows, so that the weight's gradient is summed in registers.
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + row * x_stride + column, inside, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row * dy_stride + column, inside, 0.0).to(tl.float32)
        if skip_ptr is not None:
            skip = tl.load(skip_ptr + row * skip_stride + column, inside, 0.0)
        rstd = tl.load(rstd_ptr + row * 2, row < rows, 0.0)
        if CENTERED:
            x -= tl.load(rstd_ptr + row * 2 + 1, row < rows, 0.0)
        unit = x * rstd
        dweight += dy * unit
        dbias += dy
        g = dy * weight
        dx = g - unit * (tl.sum(g * unit, 1)[:, None] / WIDTH)
        if CENTERED:
            dx -= tl.sum(g, 1)[:, None] / WIDTH
        dx *= rstd
        if skip_ptr is not None:
            dx += skip.to(tl.float32)
        tl.store(dx_ptr + row * WIDTH + column, dx, inside)
        if scales_ptr is not None:
            scale = scale_for(tl.max(magnitude(tl.where(inside, dx, 0.0)), 1)[:, None], False)
            tl.store(scales_ptr + row, scale, row < rows)
            tl.store(dx_copy_ptr + row * WIDTH + column, rounded(dx, scale), inside)
        elif dx_copy_ptr is not None:
            tl.store(dx_copy_ptr + row * WIDTH + column, dx, inside)
        if y_ptr is not None:
            y = unit * weight
            if bias_ptr is not None:
                y += tl.load(bias_ptr + column, column < WIDTH, 0.0).to(tl.float32)
            tl.store(y_ptr + row * WIDTH + column, y, inside)
    if partial_ptr is not None:
        partial_ptr += program_index(0) * WIDTH + column
        tl.store(partial_ptr, tl.sum(dweight, 0)[None, :], column < WIDTH)
        if bias_ptr is not None:
            tl.store(partial_ptr + tl.num_programs(0) * WIDTH, tl.sum(dbias, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def column_sum_kernel(
    partial_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.arange(0, ROWS)[:, None]
    column = program_index(0) * BLOCK + tl.arange(0, BLOCK)
    partial = tl.load(
        partial_ptr + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0
    )
    tl.store(out_ptr + column, tl.sum(partial, 0), column < WIDTH)


@cache
def _forward_tile(width: int) -> dict[str, int]:
    block = power_of_two(width)
    rows = max(1, 2048 // block)
    return {"WIDTH": width, "BLOCK": block, "ROWS": rows, "num_warps": min(16, rows * block // 512)}


@cache
def _backward_tile(width: int) -> tuple[dict[str, int], int]:
    """Returns the launch's constants, and how many programs share a multiprocessor."""
    block = power_of_two(width)
    rows = max(1, 4096 // block)
    warps = min(16, rows * block // 512)
    tile = {"WIDTH": width, "BLOCK": block, "ROWS": rows, "num_warps": warps}
    return tile, 16 // warps


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    offset: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output in `dtype`, what was normalised (`x + residual`), and each row's rstd and mean."""
    y, total = dense_like(x, dtype), x
    if residual is not None:
        total = dense_like(x, torch.promote_types(x.dtype, residual.dtype))
        residual = as_rows(residual)
    x = as_rows(x)
    rows, width = x.shape
    rstd = x.new_empty((rows, 2), dtype=torch.float32)
    tile = _forward_tile(width)
    launch(
        norm_forward_kernel,
        (ceil_div(rows, tile["ROWS"]),),
        *(x, residual, weight.contiguous(), None if bias is None else bias.contiguous()),
        *(y, None if residual is None else total, rstd),
        *(rows, x.stride(0), 0 if residual is None else residual.stride(0), eps),
        CENTERED=centered,
        OFFSET=offset,
        **tile,
    )
    return y, total, rstd


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rstd: Tensor,
    centered: bool,
    offset: float,
    trained: bool,
    skip: Tensor | None = None,
    dx_copy: Tensor | None = None,
    y: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of x (plus `skip`, the residual branch's) and of a `trained` weight and bias.

    The same pass fills `dx_copy` with dx in another dtype, and `y` with the forward pass's output.
    With `scales`, which gets one for each row, that copy is FP8.
    """
    dx = dense_like(x)
    dy, x, skip = as_rows(dy), as_rows(x), None if skip is None else as_rows(skip)
    rows, width = x.shape
    tile, sharing = _backward_tile(width)
    most = multiprocessors(x.device) * sharing
    programs = max(1, min(most, ceil_div(rows, tile["ROWS"])))
    sums = programs if bias is None else 2 * programs
    partial = x.new_empty((sums, width), dtype=torch.float32) if trained else None
    launch(
        norm_backward_kernel,
        (programs,),
        *(dy, x, weight.contiguous(), None if bias is None else bias.contiguous(), rstd, skip),
        *(dx, dx_copy, scales, y, partial),
        *(rows, dy.stride(0), x.stride(0), 0 if skip is None else skip.stride(0)),
        CENTERED=centered,
        OFFSET=offset,
        **tile,
    )
    if partial is None:
        return dx, None, None
    dbias = None if bias is None else _column_sum(partial[programs:], programs, bias.dtype, most)
    return dx, _column_sum(partial, programs, weight.dtype, most), dbias


def _column_sum(partial: Tensor, rows: int, dtype: torch.dtype, most_rows: int) -> Tensor:
    width = partial.shape[1]
    out = partial.new_empty(width, dtype=dtype)
    height = power_of_two(most_rows)
    block = max(16, 1024 // height)
    grid = (ceil_div(width, block),)
    launch(column_sum_kernel, grid, partial, out, rows, WIDTH=width, BLOCK=block, ROWS=height, num_warps=8)
    return out
