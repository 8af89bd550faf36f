"""This kernel casts and transposes, a tile at a time. Its scales are known already."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import as_rows, ceil_div, launch
from .rounding import rounded, widened

TILE = {"BLOCK": 128, "ROWS": 64, "num_warps": 4}


@triton.jit
def tile_at(WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, as a column, and its columns, as a row. Either may be multiplied by a stride."""
    across = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column


def grid_of(rows: int, width: int, tile: dict[str, int]) -> tuple[int]:
    return (ceil_div(rows, tile["ROWS"]) * ceil_div(width, tile["BLOCK"]),)


@triton.jit(do_not_specialize=["rows", "length", "transposed_stride"])
def fp8_transpose_kernel(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    transposed_stride: tl.tensor,
    x_stride: tl.tensor,
    BY_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`length` and `transposed_stride` count sixteens: one build serves them all, and knows the alignment."""
    if earlier_ptr is not None:  # noqa: SIM102 (only the first test is made while compiling)
        if tl.load(checksum_ptr) == tl.load(earlier_ptr):
            return
    row, column = tile_at(WIDTH, BLOCK, ROWS)
    inside = (row < rows) & (column < WIDTH)
    x = widened(tl.load(x_ptr + row * x_stride + column, inside, 0.0))
    values = rounded(x, tl.load(scale_ptr + row, row < rows, 1.0) if BY_ROW else tl.load(scale_ptr))
    at = transposed_ptr + column * transposed_stride * 16 + row
    tl.store(at, values, (row < length * 16) & (column < WIDTH))


def transpose(
    x: Tensor, scales: Tensor, out: Tensor, unless_equal: tuple[Tensor, Tensor] | None = None
) -> None:
    """Rounds (x / scales).T into `out`, whose further columns become zeros.

    Nothing is done if the two checksums in `unless_equal` agree.
    """
    x = as_rows(x)
    rows, width = x.shape
    length, stride = out.shape[1], out.stride(0)
    launch(
        fp8_transpose_kernel,
        grid_of(length, width, TILE),
        *(x, scales, out, *(unless_equal or (None, None))),
        *(rows, length // 16, stride // 16, x.stride(0)),
        BY_ROW=scales.ndim > 0,
        WIDTH=width,
        **TILE,
    )
