"""These activations write FP8 in both passes, with a scale for each row. Without a kind, they only cast.

A program holds whole rows, so it measures and writes them in one pass. A row that is too wide for the
registers is read twice, the second time from the cache.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import value_and_slope
from ..launch import as_rows, ceil_div, launch, power_of_two, program_index
from .rounding import magnitude, rounded, scale_for

WIDEST = 16384


@triton.jit
def _output(
    x_at: tl.tensor, up_at: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    y = tl.load(x_at, inside, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(up_at, inside, 0.0)
    if KIND is not None:
        y, _ = value_and_slope(y, KIND)
    if GATED:
        y *= up.to(tl.float32)
    return y


@triton.jit(do_not_specialize=["rows"])
def fp8_rows_kernel(
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    exact_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    TIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    if earlier_ptr is not None:  # noqa: SIM102 (only the first test is made while compiling)
        if tl.load(checksum_ptr) == tl.load(earlier_ptr):
            return
    row = program_index(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x_ptr, up_ptr = x_ptr + row * x_stride, up_ptr + row * up_stride
    peak = tl.zeros((ROWS, 1), tl.int32)
    if WIDTH > BLOCK:
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            y = _output(x_ptr + column, up_ptr + column, (row < rows) & (column < WIDTH), KIND, GATED)
            peak = tl.maximum(peak, tl.max(magnitude(y), 1)[:, None])
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < WIDTH)
        y = _output(x_ptr + column, up_ptr + column, inside, KIND, GATED)
        if exact_ptr is not None:
            tl.store(exact_ptr + row * WIDTH + column, y, inside)
        if WIDTH <= BLOCK:
            peak = tl.max(magnitude(y), 1)[:, None]
        tl.store(values_ptr + row * WIDTH + column, rounded(y, scale_for(peak, TIGHT)), inside)
    tl.store(scales_ptr + row, scale_for(peak, TIGHT), row < rows)


@triton.jit
def _grads(
    dy_at: tl.tensor,
    gate_at: tl.tensor,
    up_at: tl.tensor,
    inside: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the output, and the gradients of gate and up. Without an up, gate's comes twice."""
    dy = tl.load(dy_at, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_at, inside, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(up_at, inside, 0.0).to(tl.float32)
    y, slope = value_and_slope(gate, KIND)
    dgate = dy * slope
    dup = dy * y if GATED else dgate
    if GATED:
        dgate *= up
        y *= up
    return y, dgate, dup


@triton.jit(do_not_specialize=["rows"])
def fp8_activation_backward_kernel(
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grads_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    y_ptr: tl.tensor,
    y_scales_ptr: tl.tensor,
    rows: tl.tensor,
    dy_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = program_index(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dy_ptr, gate_ptr, up_ptr = (
        dy_ptr + row * dy_stride,
        gate_ptr + row * gate_stride,
        up_ptr + row * up_stride,
    )
    grads_ptr += row * (WIDTH * (1 + GATED))
    peak, y_peak = tl.zeros((ROWS, 1), tl.int32), tl.zeros((ROWS, 1), tl.int32)
    if WIDTH > BLOCK:
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            inside = (row < rows) & (column < WIDTH)
            y, dgate, dup = _grads(dy_ptr + column, gate_ptr + column, up_ptr + column, inside, KIND, GATED)
            y_peak = tl.maximum(y_peak, tl.max(magnitude(y), 1)[:, None])
            peak = tl.maximum(peak, tl.max(tl.maximum(magnitude(dgate), magnitude(dup)), 1)[:, None])
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < WIDTH)
        y, dgate, dup = _grads(dy_ptr + column, gate_ptr + column, up_ptr + column, inside, KIND, GATED)
        if y_ptr is not None:
            if WIDTH <= BLOCK:
                y_peak = tl.max(magnitude(y), 1)[:, None]
            tl.store(y_ptr + row * WIDTH + column, rounded(y, scale_for(y_peak, False)), inside)
        if WIDTH <= BLOCK:
            peak = tl.max(tl.maximum(magnitude(dgate), magnitude(dup)), 1)[:, None]
        scale = scale_for(peak, False)
        tl.store(grads_ptr + column, rounded(dgate, scale), inside)
        if GATED:
            tl.store(grads_ptr + WIDTH + column, rounded(dup, scale), inside)
    tl.store(scales_ptr + row, scale_for(peak, False), row < rows)
    if y_ptr is not None:
        tl.store(y_scales_ptr + row, scale_for(y_peak, False), row < rows)


@cache
def _tile(width: int, each_thread: int) -> dict[str, int]:
    block = power_of_two(width) if width <= WIDEST else WIDEST // 2
    warps = min(32, max(4, block // 32 // each_thread))
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, 2048 // block), "num_warps": warps}


def empty_rows(like: Tensor, width: int, exact: torch.dtype | None) -> tuple[Tensor, Tensor, Tensor | None]:
    return (
        like.new_empty((len(like), width), dtype=torch.float8_e4m3fn),
        like.new_empty((len(like), 1), dtype=torch.float32),
        None if exact is None else like.new_empty((len(like), width), dtype=exact),
    )


def _fill(gate: Tensor, up: Tensor | None, kind: str | None, tight: bool, *pointers: Tensor | None) -> None:
    gate = as_rows(gate)
    (rows, width), other = gate.shape, gate if up is None else as_rows(up)
    tile = _tile(width, 32)
    launch(
        fp8_rows_kernel,
        (ceil_div(rows, tile["ROWS"]),),
        *(gate, other, *pointers, rows, gate.stride(0), other.stride(0)),
        KIND=kind,
        GATED=up is not None,
        TIGHT=tight,
        **tile,
    )


def activate(
    gate: Tensor, up: Tensor | None, kind: str, exact: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the activation's values and tight scales, and itself in the dtype `exact` if that is given."""
    outputs = empty_rows(gate, gate.shape[1], exact)
    _fill(gate, up, kind, True, *outputs, None, None)
    return outputs


def by_row(
    x: Tensor,
    tight: bool,
    out: tuple[Tensor, Tensor] | None = None,
    unless_equal: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns x's values and scales. `out` stays as it is if the two checksums in `unless_equal` agree."""
    out = out or empty_rows(x, x.shape[1], None)[:2]
    _fill(x, None, None, tight, *out, None, *(unless_equal or (None, None)))
    return out


def activate_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, kind: str, wants_y: bool
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor] | None]:
    """Returns the values and scales of gate's and up's gradients side by side, and of the activation."""
    dy, gate = as_rows(dy), as_rows(gate)
    (rows, width), other = gate.shape, gate if up is None else as_rows(up)
    grads, tile = empty_rows(dy, width * (1 if up is None else 2), None)[:2], _tile(width, 16)
    y = empty_rows(dy, width, None)[:2] if wants_y else None
    launch(
        fp8_activation_backward_kernel,
        (ceil_div(rows, tile["ROWS"]),),
        *(dy, gate, other, *grads, *(y or (None, None)), rows, dy.stride(0), gate.stride(0), other.stride(0)),
        KIND=kind,
        GATED=up is not None,
        **tile,
    )
    return grads, y
