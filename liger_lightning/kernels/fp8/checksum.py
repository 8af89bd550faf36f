"""This kernel hashes matrices, by the sum of their tiles' hashes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..hashing import hash_of
from ..launch import as_rows, launch, power_of_two
from .tiles import grid_of, tile_at


@triton.jit(do_not_specialize=["rows", "first_row"])
def fp8_checksum_kernel(
    x_ptr: tl.tensor,
    checksum_ptr: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tile_at(WIDTH, BLOCK, ROWS)
    x = tl.load(x_ptr + row * stride + column, (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
    tl.atomic_add(checksum_ptr, hash_of(x, row + first_row + WIDTH, column), sem="relaxed")


def checksum(parts: Sequence[Tensor]) -> Tensor:
    total, first_row = parts[0].new_zeros((), dtype=torch.int64), 0
    for x in map(as_rows, parts):
        rows, width = x.shape
        block = min(power_of_two(width), 1024)
        tile = {"WIDTH": width, "BLOCK": block, "ROWS": 8192 // block, "num_warps": 4}
        launch(
            fp8_checksum_kernel, grid_of(rows, width, tile), x, total, rows, first_row, x.stride(0), **tile
        )
        first_row += rows
    return total
