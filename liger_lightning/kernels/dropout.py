"""These are LoRA's three products that meet a dropout mask.

Masks are drawn where they are used, and never stored.

`a` has the A matrices of several adapters one below the other, and `inner` has their columns side by side.
A mask's value depends on the key, the adapter's stream, the token's row and the column, and on nothing else.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import as_rows, ceil_div, launch, power_of_two, program_index

VARYING = ["rows", "first_row", "key", "more_key", "stream"]
# (ROWS, COLUMNS, warps, stages)
PRODUCT, INPUT_GRAD, WEIGHT_GRAD = (16, 256, 4, 3), (32, 128, 4, 1), (128, 32, 4, 3)


@triton.jit
def _keys(key: tl.tensor, more_key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Without `more_key`, `key` points to both: a CUDA graph's arguments cannot change."""
    if more_key is None:
        first, second = tl.load(key), tl.load(key + 1)
    else:
        first, second = key, more_key
    return first, second


@triton.jit
def _is_kept(
    key: tl.tensor,
    more_key: tl.tensor,
    stream: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    DROPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One Philox draw decides eight columns, with 16 bits each. DROPPED of the 65,536 values drop."""
    zero = tl.zeros((ROWS, COLUMNS // 8), tl.uint32)
    eighth = zero + (first_column // 8 + tl.arange(0, COLUMNS // 8)[None, :]).to(tl.uint32)
    counter = zero + row[:, None].to(tl.uint32)
    a, b, c, d = tl.philox(
        key, eighth, counter, zero + stream.to(tl.uint32), zero + more_key.to(tl.uint32), 7
    )
    words = tl.join(tl.join(a, b), tl.join(c, d))
    return tl.join(words & 0xFFFF, words >> 16).reshape(ROWS, COLUMNS) >= DROPPED


@triton.jit(do_not_specialize=VARYING)
def dropout_product_kernel(
    x: tl.tensor,
    a: tl.tensor,
    inner: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    key: tl.tensor,
    more_key: tl.tensor,
    stream: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    DROPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes `inner = scale * (x * mask) @ a.T`."""
    keys = _keys(key, more_key)
    ACROSS: tl.constexpr = (RANK + LANES - 1) // LANES
    row = program_index(0) // (ADAPTERS * ACROSS) * ROWS + tl.arange(0, ROWS)
    adapter, lane = (
        tl.program_id(0) // ACROSS % ADAPTERS,
        tl.program_id(0) % ACROSS * LANES + tl.arange(0, LANES),
    )
    own, total = adapter * RANK + lane, tl.zeros((ROWS, LANES), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        values = tl.load(x + row[:, None] * STRIDE + column, (row < rows)[:, None] & (column < WIDTH), 0.0)
        weights = tl.load(a + own[:, None] * WIDTH + column, (lane < RANK)[:, None] & (column < WIDTH), 0.0)
        kept = _is_kept(keys[0], keys[1], stream + adapter, first_row + row, first, DROPPED, ROWS, COLUMNS)
        total = tl.dot(tl.where(kept, values, 0.0), tl.trans(weights), total, input_precision="ieee")
    at = inner + row[:, None] * (ADAPTERS * RANK) + own[None, :]
    tl.store(at, total * scale, (row < rows)[:, None] & (lane < RANK)[None, :])


@triton.jit(do_not_specialize=VARYING)
def dropout_input_grad_kernel(
    dinner: tl.tensor,
    a: tl.tensor,
    dx: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    key: tl.tensor,
    more_key: tl.tensor,
    stream: tl.tensor,
    WIDTH: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    DROPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`dx` is the sum over the adapters of `(dinner @ a) * mask`."""
    keys = _keys(key, more_key)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row, first = program_index(0) // ACROSS * ROWS + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * COLUMNS
    column, live = (first + tl.arange(0, COLUMNS))[None, :], (row < rows)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for adapter in tl.static_range(ADAPTERS):
        part = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, RANK, LANES):
            lane = start + tl.arange(0, LANES)
            own = adapter * RANK + lane
            at = dinner + row[:, None] * (ADAPTERS * RANK) + own[None, :]
            weights = tl.load(
                a + own[:, None] * WIDTH + column, (lane < RANK)[:, None] & (column < WIDTH), 0.0
            )
            part = tl.dot(
                tl.load(at, live & (lane < RANK)[None, :], 0.0), weights, part, input_precision="ieee"
            )
        kept = _is_kept(keys[0], keys[1], stream + adapter, first_row + row, first, DROPPED, ROWS, COLUMNS)
        total += tl.where(kept, part, 0.0)
    tl.store(dx + row[:, None] * WIDTH + column, total, live & (column < WIDTH))


@triton.jit(do_not_specialize=VARYING)
def dropout_weight_grad_kernel(
    x: tl.tensor,
    dinner: tl.tensor,
    da: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    key: tl.tensor,
    more_key: tl.tensor,
    stream: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    DROPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes `da = dinner.T @ (x * mask)`. A program walks all the rows, so there are no atomics."""
    keys = _keys(key, more_key)
    ACROSS: tl.constexpr = (RANK + LANES - 1) // LANES
    first = tl.program_id(0) // (ADAPTERS * ACROSS) * COLUMNS
    adapter, lane = (
        tl.program_id(0) // ACROSS % ADAPTERS,
        tl.program_id(0) % ACROSS * LANES + tl.arange(0, LANES),
    )
    own, column = adapter * RANK + lane, (first + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((LANES, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)
        live = (row < rows)[:, None]
        values = tl.load(x + row[:, None] * STRIDE + column, live & (column < WIDTH), 0.0)
        grads = tl.load(
            dinner + row[:, None] * (ADAPTERS * RANK) + own[None, :], live & (lane < RANK)[None, :], 0.0
        )
        kept = _is_kept(keys[0], keys[1], stream + adapter, first_row + row, first, DROPPED, ROWS, COLUMNS)
        total = tl.dot(tl.trans(grads), tl.where(kept, values, 0.0), total, input_precision="ieee")
    tl.store(da + own[:, None] * WIDTH + column, total, (lane < RANK)[:, None] & (column < WIDTH))


class Masked:
    """Launches for adapters that share an input. `where` is the first row, the two keys and the stream."""

    def __init__(
        self, a: Tensor, adapters: int, dropped: int, where: tuple[int, int | Tensor, int | None, int]
    ) -> None:
        self.a, self.where, rank = a, where, len(a) // adapters
        lanes = min(max(power_of_two(rank), 16), 64 if a.itemsize == 2 else 16)
        self.shape, self.across = (
            (a.shape[1], adapters, rank, lanes, dropped),
            adapters * ceil_div(rank, lanes),
        )

    def _launch(
        self, kernel: triton.JITFunction, programs: int, tile: tuple[int, ...], *args: object
    ) -> None:
        rows, columns, warps, stages = tile
        stages = stages if self.a.itemsize == 2 and self.shape[3] <= 32 else 1  # For 64 KiB of shared memory.
        launch(kernel, (programs,), *args, *self.shape, rows, columns, num_warps=warps, num_stages=stages)

    def product(self, x: Tensor, scale: float) -> Tensor:
        x, rows = as_rows(x), x.shape[0]
        inner, programs = x.new_empty((rows, self.a.shape[0])), ceil_div(rows, PRODUCT[0]) * self.across
        arguments = (x, self.a, inner, float(scale), rows, *self.where, x.stride(0))
        self._launch(dropout_product_kernel, programs, PRODUCT, *arguments)
        return inner

    def input_grad(self, dinner: Tensor) -> Tensor:
        rows, width = dinner.shape[0], self.shape[0]
        dx, programs = (
            dinner.new_empty((rows, width)),
            ceil_div(rows, INPUT_GRAD[0]) * ceil_div(width, INPUT_GRAD[1]),
        )
        self._launch(dropout_input_grad_kernel, programs, INPUT_GRAD, dinner, self.a, dx, rows, *self.where)
        return dx

    def weight_grad(self, x: Tensor, dinner: Tensor, dtype: torch.dtype) -> Tensor:
        x, da = as_rows(x), self.a.new_empty(self.a.shape, dtype=dtype)
        arguments = (x, dinner, da, x.shape[0], *self.where, x.stride(0))
        self._launch(
            dropout_weight_grad_kernel,
            ceil_div(self.shape[0], WEIGHT_GRAD[1]) * self.across,
            WEIGHT_GRAD,
            *arguments,
        )
        return da
