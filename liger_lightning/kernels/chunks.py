"""This kernel lays gradients out for a reduce-scatter, as `torch._chunk_cat` does."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch, program_index

_BLOCK, _WARPS = 2048, 4


@triton.jit
def chunks_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    chunk: tl.tensor,
    start: tl.tensor,
    out_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tiles = tl.cdiv(chunk, BLOCK)
    rank = program_index(0) // tiles
    within = program_index(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    places = rank * chunk + within
    x = tl.load(x_ptr + places, (within < chunk) & (places < size), 0.0)
    tl.store(out_ptr + rank * out_stride + start + within, x.to(tl.float32), within < chunk)


def join_chunks(tensors: Sequence[Tensor], out: Tensor) -> None:
    """Fills row r of `out` with the r-th chunk of each contiguous tensor in turn.

    A tensor is cut along its first dimension, and a chunk that is too short ends in zeros.
    """
    ranks, start = out.shape[0], 0
    for x in tensors:
        chunk = ceil_div(x.shape[0], ranks) * x.shape[1:].numel()
        grid = (ranks * ceil_div(chunk, _BLOCK),)
        launch(
            chunks_kernel,
            grid,
            x,
            out,
            x.numel(),
            chunk,
            start,
            out.stride(0),
            BLOCK=_BLOCK,
            num_warps=_WARPS,
        )
        start += chunk
