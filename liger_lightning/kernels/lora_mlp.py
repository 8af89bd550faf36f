"""These kernels run a gated MLP's activation, with its LoRA adapters' products that touch the wide tensors.

    gate += inner_gate @ b_gate.T       y = f(gate) * up
    up += inner_up @ b_up.T             inner_down = scale * y @ a_down.T

`inner` has the gate's and the up adapter's columns side by side. Sums that cross programs are left in parts,
in fp32, and a second kernel adds those in a fixed order.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import value_and_slope
from .launch import ceil_div, is_hopper, launch, multiprocessors, power_of_two, program_index


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    resident: int = 2  # How many programs an SM holds at once.


# For half precision and ranks up to 16 on Hopper; for half precision otherwise; for fp32.
FORWARD = Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 1)
BACKWARD = Tile(32, 64, 4, 3, 3), Tile(32, 64, 4, 2), Tile(16, 32, 4, 1)
# The columns that a program walks in the forward pass.
SPAN = 512


@triton.jit
def _load(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:
    return tl.load(matrix + row * stride + column, (row < rows) & (column < columns), 0.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, onto: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, onto, input_precision="ieee")


@triton.jit
def _transposed(x: tl.tensor) -> tl.tensor:
    """Returns x's transpose in fp32.

    A product with the identity is exact, and makes Triton prefetch x into shared memory.

    Before a plain cast, it would prefetch into registers, and spill.
    """
    if x.dtype == tl.float32:
        wide = tl.trans(x)
    else:
        index = tl.arange(0, x.shape[0])
        wide = tl.dot(tl.trans(x), tl.where(index[:, None] == index[None, :], 1.0, 0.0).to(x.dtype))
    return wide


@triton.jit(do_not_specialize=["rows"])
def lora_mlp_forward_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    inner: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    a_down: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program walks SPAN columns of its rows."""
    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row, span = program_index(0) // SPANS * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(0) % SPANS
    lane, total = tl.arange(0, LANES), tl.zeros((ROWS, LANES), tl.float32)
    inner_gate = _load(inner, row, lane[None, :], rows, RANK, 2 * RANK)
    inner_up = _load(inner + RANK, row, lane[None, :], rows, RANK, 2 * RANK)
    for first in tl.range(0, SPAN, COLUMNS, num_stages=STAGES):
        column = span * SPAN + first + tl.arange(0, COLUMNS)
        g = _load(gate, row, column[None, :], rows, WIDTH, WIDTH).to(tl.float32)
        u = _load(up, row, column[None, :], rows, WIDTH, WIDTH).to(tl.float32)
        g = _dot(inner_gate, _load(b_gate, column[None, :], lane[:, None], WIDTH, RANK, RANK), g)
        u = _dot(inner_up, _load(b_up, column[None, :], lane[:, None], WIDTH, RANK, RANK), u)
        value = (value_and_slope(g, KIND)[0] * u).to(gate.dtype.element_ty)
        if y is not None:
            tl.store(y + row * WIDTH + column[None, :], value, (row < rows) & (column[None, :] < WIDTH))
        total = _dot(value, _load(a_down, lane[None, :], column[:, None], RANK, WIDTH, WIDTH), total)
    at = parts + (span.to(tl.int64) * rows + row) * RANK + lane[None, :]
    tl.store(at, total, (row < rows) & (lane[None, :] < RANK))


@triton.jit(do_not_specialize=["rows", "span"])
def lora_mlp_backward_kernel(
    dy: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    inner: tl.tensor,
    dinner_down: tl.tensor,
    b_gate: tl.tensor,
    b_up: tl.tensor,
    a_down: tl.tensor,
    dup: tl.tensor,
    weight_parts: tl.tensor,
    dinner_parts: tl.tensor,
    rows: tl.tensor,
    span: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program walks `span` rows of its columns, and overwrites `dy` with the gate's gradient.

    Wide tiles are transposed, so that they stay in registers for the products that sum over rows.
    """
    STRIPS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    part, strip = program_index(0) // STRIPS, tl.program_id(0) % STRIPS
    column, lane = strip * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, LANES)[None, :]
    gate_b = _load(b_gate, column[:, None], lane, WIDTH, RANK, RANK)
    up_b = _load(b_up, column[:, None], lane, WIDTH, RANK, RANK)
    down_a = _load(a_down, lane, column[:, None], RANK, WIDTH, WIDTH)
    da = tl.zeros((COLUMNS, LANES), tl.float32)
    db_gate, db_up = da, da
    for first in tl.range(0, tl.minimum(span, rows - part * span).to(tl.int32), ROWS, num_stages=STAGES):
        # Only `start` has 64 bits, which saves registers.
        start, row = part * span + first, tl.arange(0, ROWS)[:, None]
        left, wide = (rows - start).to(tl.int32), start * WIDTH
        at, inside = row * WIDTH + column[None, :], (row < left) & (column[None, :] < WIDTH)
        inner_gate = _load(inner + start * (2 * RANK), row, lane, left, RANK, 2 * RANK)
        inner_up = _load(inner + start * (2 * RANK) + RANK, row, lane, left, RANK, 2 * RANK)
        dinner = _load(dinner_down + start * RANK, row, lane, left, RANK, RANK)
        g = _dot(gate_b, tl.trans(inner_gate), _transposed(tl.load(gate + wide + at, inside, 0.0)))
        u = _dot(up_b, tl.trans(inner_up), _transposed(tl.load(up + wide + at, inside, 0.0)))
        d = _dot(down_a, tl.trans(dinner), _transposed(tl.load(dy + wide + at, inside, 0.0)))
        value, slope = value_and_slope(g, KIND)
        y, dg, du = (value * u).to(up_b.dtype), (d * slope * u).to(up_b.dtype), (d * value).to(up_b.dtype)
        da, db_gate, db_up = _dot(y, dinner, da), _dot(dg, inner_gate, db_gate), _dot(du, inner_up, db_up)
        tl.store(dy + wide + at, tl.trans(dg), inside)
        tl.store(dup + wide + at, tl.trans(du), inside)
        if dinner_parts is not None:
            thin = dinner_parts + (strip.to(tl.int64) * rows + start) * (2 * RANK) + (row * (2 * RANK) + lane)
            zeros, live = tl.zeros((ROWS, LANES), tl.float32), (row < left) & (lane < RANK)
            tl.store(thin, _dot(tl.trans(dg), gate_b, zeros), live)
            tl.store(thin + RANK, _dot(tl.trans(du), up_b, zeros), live)
    sums, real = weight_parts + part * (3 * WIDTH * RANK), (column[:, None] < WIDTH) & (lane < RANK)
    tl.store(sums + lane * WIDTH + column[:, None], da, real)
    tl.store(sums + (WIDTH + column[:, None]) * RANK + lane, db_gate, real)
    tl.store(sums + (2 * WIDTH + column[:, None]) * RANK + lane, db_up, real)


@triton.jit(do_not_specialize=["count", "rows"])
def lora_mlp_sum_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, size = program_index(0) * BLOCK + tl.arange(0, BLOCK), rows.to(tl.int64) * WIDTH
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, count, PARTS):
        total += _load(parts, first + tl.arange(0, PARTS)[:, None], at[None, :], count, size, size)
    tl.store(out + at, tl.sum(total, 0) * scale, at < size)


def _summed(parts: Tensor, scale: float, dtype: torch.dtype, block: int) -> Tensor:
    """A program takes `block` values from each of as many parts as fill its tile."""
    count, rows, width = parts.shape
    out, grid = parts.new_empty((rows, width), dtype=dtype), (ceil_div(rows * width, block),)
    launch(lora_mlp_sum_kernel, grid, parts, out, float(scale), count, rows, width, 2048 // block, block)
    return out


@lru_cache(maxsize=1024)
def _tiles_each(tiles: int, strips: int, at_once: int) -> int:
    """Returns how many tiles each program should take, so that the last wave ends soonest.

    A program's start and end cost about two more.
    """
    choices = (ceil_div(tiles, spans) for spans in range(1, 33))
    return min(choices, key=lambda each: ceil_div(strips * ceil_div(tiles, each), at_once) * (each + 2))


class Adapters(NamedTuple):
    """These are contiguous, and in the dtype of the work.

    The two scales are those of `inner` and of `inner_down`.
    """

    b_gate: Tensor
    b_up: Tensor
    a_down: Tensor
    scale: float
    down_scale: float
    kind: str

    def _tile(self, tiles: tuple[Tile, ...]) -> Tile:
        a = self.a_down
        return tiles[2 if a.itemsize > 2 else 0 if a.shape[0] <= 16 and is_hopper(a.device) else 1]

    def _constants(self, tile: Tile) -> dict[str, object]:
        rank, width = self.a_down.shape
        sizes = {"WIDTH": width, "RANK": rank, "LANES": max(power_of_two(rank), 16)}
        shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages}
        return {"KIND": self.kind, **sizes, **shape, "num_warps": tile.warps}

    def forward(self, gate: Tensor, up: Tensor, inner: Tensor, wants_y: bool) -> tuple[Tensor | None, Tensor]:
        """Returns y and `inner_down`. Gate and up are contiguous, and lack their adapters' terms."""
        (rows, width), tile = gate.shape, self._tile(FORWARD)
        span = min(SPAN, ceil_div(width, tile.columns) * tile.columns)
        y, spans = torch.empty_like(gate) if wants_y else None, ceil_div(width, span)
        parts = gate.new_empty((spans, rows, len(self.a_down)), dtype=torch.float32)
        launch(
            lora_mlp_forward_kernel,
            (ceil_div(rows, tile.rows) * spans,),
            *(gate, up, inner, self.b_gate, self.b_up, self.a_down, y, parts, rows),
            SPAN=span,
            **self._constants(tile),
        )
        return y, _summed(parts, self.down_scale, gate.dtype, 128)

    def backward(
        self, dy: Tensor, gate: Tensor, up: Tensor, inner: Tensor, dinner_down: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """`dy` lacks the down adapter's term, and becomes the gate's gradient.

        Returns up's gradient; that of the unscaled inner values, where it is cheap here; and in `dtype`,
        those of `a_down`, `b_gate` and `b_up`.
        """
        (rows, width), rank = gate.shape, len(self.a_down)
        tile = self._tile(BACKWARD)
        strips, tiles = ceil_div(width, tile.columns), max(ceil_div(rows, tile.rows), 1)
        span = _tiles_each(tiles, strips, tile.resident * multiprocessors(dy.device)) * tile.rows
        dup, spans = torch.empty_like(dy), ceil_div(rows, span)
        weights = dy.new_empty((spans, 3, width * rank), dtype=torch.float32)
        # Writing and reading these parts must cost no more than reading the two wide gradients again.
        is_cheap = 8 * rank <= tile.columns * dy.itemsize
        dinners = weights.new_empty((strips, rows, 2 * rank)) if is_cheap else None
        launch(
            lora_mlp_backward_kernel,
            (spans * strips,),
            *(dy, gate, up, inner, dinner_down, self.b_gate, self.b_up, self.a_down),
            *(dup, weights, dinners, rows, span),
            **self._constants(tile),
        )
        dinner = None if dinners is None else _summed(dinners, self.scale, dy.dtype, 128)
        da, db_gate, db_up = _summed(weights, 1.0, dtype, 1024)
        return dup, dinner, [da.view(rank, width), db_gate.view(width, rank), db_up.view(width, rank)]
