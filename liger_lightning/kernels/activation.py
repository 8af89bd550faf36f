"""These kernels compute SiLU, GELU and squared ReLU, alone or as the gate of a second input.

y = f(gate) * up        dgate = dy * up * f'(gate)        dup = dy * f(gate)
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from .launch import as_rows, ceil_div, dense_like, launch, power_of_two, program_index


@triton.jit
def value_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation and its derivative. Each activation is x * share(x)."""
    if KIND == "silu":
        share = tl.sigmoid(x)
        rise = share * (1 - share)
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u); 1.5957... is 2 * sqrt(2 / pi).
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        rise = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    elif KIND == "relu2":
        share = tl.maximum(x, 0.0)
        rise = (x > 0).to(tl.float32)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return x * share, share + x * rise


@triton.jit
def softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns log(1 + exp(x)) and its derivative."""
    small = tl.exp(-tl.abs(x))
    # log(1 + small), corrected for what the sum rounds away: decays near 1 consist of it.
    total = 1 + small
    value = tl.maximum(x, 0.0) + tl.log(total) + (small - (total - 1)) / total
    return value, tl.where(x > 0, 1.0, small) / total


@triton.jit
def _tile(
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    across = (WIDTH + BLOCK - 1) // BLOCK
    row = program_index(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def activation_forward_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, BLOCK, ROWS)
    y, _ = value_and_slope(tl.load(gate_ptr + row * gate_stride + column, inside, 0.0).to(tl.float32), KIND)
    if up_ptr is not None:
        y *= tl.load(up_ptr + row * up_stride + column, inside, 0.0).to(tl.float32)
    tl.store(y_ptr + row * WIDTH + column, y, inside)


@triton.jit(do_not_specialize=["rows"])
def activation_backward_kernel(
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    dup_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    dy_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    grad_stride: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, BLOCK, ROWS)
    dy = tl.load(dy_ptr + row * dy_stride + column, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + row * gate_stride + column, inside, 0.0).to(tl.float32)
    if up_ptr is not None:
        up = tl.load(up_ptr + row * up_stride + column, inside, 0.0).to(tl.float32)
    y, slope = value_and_slope(gate, KIND)
    if up_ptr is not None:
        tl.store(dup_ptr + row * grad_stride + column, dy * y, inside)
        slope *= up
        y *= up
    tl.store(dgate_ptr + row * grad_stride + column, dy * slope, inside)
    if y_ptr is not None:
        tl.store(y_ptr + row * WIDTH + column, y, inside)


@cache
def _tile_shape(width: int) -> dict[str, int]:
    block = min(power_of_two(width), 1024)
    return {"WIDTH": width, "BLOCK": block, "ROWS": 2048 // block, "num_warps": 4}


def _grid(rows: int, tile: dict[str, int]) -> tuple[int]:
    return (ceil_div(rows, tile["ROWS"]) * ceil_div(tile["WIDTH"], tile["BLOCK"]),)


def forward(gate: Tensor, up: Tensor | None, kind: str) -> Tensor:
    y = dense_like(gate)
    gate, up = as_rows(gate), None if up is None else as_rows(up)
    rows, tile = gate.shape[0], _tile_shape(gate.shape[1])
    strides = gate.stride(0), 0 if up is None else up.stride(0)
    launch(activation_forward_kernel, _grid(rows, tile), gate, up, y, rows, *strides, KIND=kind, **tile)
    return y


def backward(
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None,
    kind: str,
    dgate: Tensor,
    dup: Tensor | None,
    y: Tensor | None,
) -> None:
    """Fills `dgate` and `dup`, which share one row stride, and `y` with the forward pass's output."""
    dy, gate, up = as_rows(dy), as_rows(gate), None if up is None else as_rows(up)
    rows, tile = gate.shape[0], _tile_shape(gate.shape[1])
    launch(
        activation_backward_kernel,
        _grid(rows, tile),
        *(dy, gate, up, dgate, dup, y, rows),
        *(dy.stride(0), gate.stride(0), 0 if up is None else up.stride(0), as_rows(dgate).stride(0)),
        KIND=kind,
        **tile,
    )
