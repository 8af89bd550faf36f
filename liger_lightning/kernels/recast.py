"""This kernel keeps an fp32 tensor's cast up to date, and writes only the tiles that have changed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .hashing import hash_of
from .launch import ceil_div, launch, program_index

_ROWS, _BLOCK, _WARPS = 4, 1024, 4


@triton.jit
def recast_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    hashes_ptr: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = program_index(0)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    places = tile * (ROWS * BLOCK) + row * BLOCK + column
    x = tl.load(x_ptr + places, places < size, 0.0)
    found = hash_of(x, row + BLOCK, column)
    # Zero says that nothing has been written yet.
    if (found != tl.load(hashes_ptr + tile)) | (found == 0):
        tl.store(out_ptr + places, x, places < size)
        tl.debug_barrier()  # Every warp must have read the old hash.
        tl.store(hashes_ptr + tile, found)


def empty_hashes(x: Tensor) -> Tensor:
    """Returns room for the hashes of x's tiles. It must be zeroed before the first `recast`."""
    return x.new_empty(ceil_div(x.numel(), _ROWS * _BLOCK), dtype=torch.int64)


def recast(x: Tensor, out: Tensor, hashes: Tensor) -> None:
    """Makes `out` the cast of `x`. Both are contiguous, and only this function writes `out` and `hashes`."""
    launch(
        recast_kernel,
        (hashes.numel(),),
        x,
        out,
        hashes,
        x.numel(),
        ROWS=_ROWS,
        BLOCK=_BLOCK,
        num_warps=_WARPS,
    )
