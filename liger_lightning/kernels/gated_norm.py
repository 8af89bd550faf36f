"""These kernels gate each head's output, with an RMSNorm if there is a weight.

unit = x * rstd                         y = unit * weight * f(gate)
g = dy * weight * f(gate)               dx = rstd * (g - unit * mean(g * unit))

The kind "silu_first" gates the norm's input instead. There are WEIGHTS weights: one, or one for each head.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat.triton import Kernel
from .activation import value_and_slope
from .launch import ceil_div, dense_last, dense_like, launch, multiprocessors, power_of_two, program_index


@triton.jit
def _gate(
    gate: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    KIND: tl.constexpr,
    TOKEN: tl.constexpr,
    HEAD: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    z = tl.load(gate + row // HEADS * TOKEN + row % HEADS * HEAD + column, inside, 0.0).to(tl.float32)
    if KIND == "sigmoid":
        value = tl.sigmoid(z)
        slope = value * (1 - value)
    elif KIND == "silu_first":
        value, slope = value_and_slope(z, "silu")
    else:
        value, slope = value_and_slope(z, KIND)
    return value, slope


@triton.jit
def _weight(
    weight: tl.tensor, row: tl.tensor, column: tl.tensor, WEIGHTS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    if WEIGHTS > 1:
        weight += row % WEIGHTS * WIDTH
    return tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def gated_norm_forward_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    KIND: tl.constexpr,
    GATE_TOKEN: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = program_index(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * WIDTH + column, inside, 0.0).to(tl.float32)
    gate, _slope = _gate(gate_ptr, row, column, inside, KIND, GATE_TOKEN, GATE_HEAD, HEADS)
    if KIND == "silu_first":
        x *= gate
    if weight_ptr is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
        x *= _weight(weight_ptr, row, column, WEIGHTS, WIDTH)
    if KIND != "silu_first":
        x *= gate
    tl.store(y_ptr + row * WIDTH + column, x, inside)


@triton.jit(do_not_specialize=["rows"])
def gated_norm_backward_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    y_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    KIND: tl.constexpr,
    GATE_TOKEN: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column, weight = tl.arange(0, BLOCK)[None, :], 1.0
    # The number of programs is a multiple of WEIGHTS, so each row of a program keeps to one weight.
    first_row = program_index(0) * ROWS + tl.arange(0, ROWS)[:, None]
    if weight_ptr is not None:
        weight = _weight(weight_ptr, first_row, column, WEIGHTS, WIDTH)
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    # A few programs walk all the rows, so that the weight's gradient is summed in registers.
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        unit = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + at, inside, 0.0).to(tl.float32)
        gate, slope = _gate(gate_ptr, row, column, inside, KIND, GATE_TOKEN, GATE_HEAD, HEADS)
        if KIND == "silu_first":
            slope *= unit
            unit *= gate
            outer = 1.0
        else:
            outer = gate
        dx = dy * weight * outer
        if weight_ptr is not None:
            rstd = tl.where(row < rows, tl.rsqrt(tl.sum(unit * unit, 1)[:, None] / WIDTH + eps), 0.0)
            unit *= rstd
            dx = rstd * (dx - unit * (tl.sum(dx * unit, 1)[:, None] / WIDTH))
            dweight += dy * outer * unit
        if KIND == "silu_first":
            tl.store(dx_ptr + at, dx * gate, inside)
            tl.store(dgate_ptr + at, dx * slope, inside)
        else:
            tl.store(dx_ptr + at, dx, inside)
            tl.store(dgate_ptr + at, dy * unit * weight * slope, inside)
        if y_ptr is not None:
            tl.store(y_ptr + at, unit * weight * outer, inside)
    if partial_ptr is not None:
        if WEIGHTS > 1:
            tl.store(partial_ptr + first_row * WIDTH + column, dweight, column < WIDTH)
        else:
            sums = tl.sum(dweight, 0)[None, :]
            tl.store(partial_ptr + program_index(0) * WIDTH + column, sums, column < WIDTH)


@cache
def _tile(width: int) -> tuple[int, int, int]:
    block = power_of_two(width)
    return width, block, max(1, 2048 // block)


def _weights(x: Tensor, weight: Tensor | None) -> int:
    return 1 if weight is None else weight.shape[0] // x.shape[2]


def _launch(
    kernel: Kernel,
    programs: int,
    eps: float,
    kind: str,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    *others: object,
) -> None:
    (tokens, heads, width), gate = x.shape, dense_last(gate)
    tile = _tile(width)
    sizes = (*gate.stride()[:2], heads, _weights(x, weight), *tile)
    warps = min(max(tile[1] // 512, 4), 16)  # A thread holds 16 values of each row.
    tensors = (x.contiguous(), gate, weight, *others)
    launch(kernel, (programs,), *tensors, tokens * heads, eps, kind, *sizes, num_warps=warps)


def _tiles(x: Tensor) -> int:
    return ceil_div(x.shape[0] * x.shape[1], _tile(x.shape[2])[2])


def forward(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, kind: str) -> Tensor:
    """Returns the gated output. x and the gate are (tokens, heads, size)."""
    y, weight = dense_like(x), None if weight is None else weight.contiguous()
    _launch(gated_norm_forward_kernel, _tiles(x), eps, kind, x, gate, weight, y)
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float,
    kind: str,
    trained: bool,
    wants_y: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of x, the gate and a `trained` weight, and the output if it is wanted."""
    dx, dgate, y = dense_like(x), gate.new_empty(x.shape), dense_like(x) if wants_y else None
    weights, weight = _weights(x, weight), None if weight is None else weight.contiguous()
    programs = ceil_div(min(_tiles(x), 4 * multiprocessors(x.device)), weights) * weights
    shares = programs // weights * _tile(x.shape[2])[2] if weights > 1 else programs
    partial = x.new_empty((shares, weights * x.shape[2]), dtype=torch.float32) if trained else None
    tensors = (weight, dy.contiguous(), dx, dgate, y, partial)
    _launch(gated_norm_backward_kernel, programs, eps, kind, x, gate, *tensors)
    return dx, dgate, None if partial is None or weight is None else partial.sum(0).to(weight.dtype), y
