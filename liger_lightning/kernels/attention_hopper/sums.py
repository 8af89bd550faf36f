"""These plain Triton kernels run before and after Hopper's backward kernel.

A block is STEP queries of one head. It has its statistics and the fp32 sums of q's gradient in whole tiles,
so that the backward kernel needs no masks for them.
"""

import triton
import triton.language as tl

from ..attention_tiles import find_block, tile
from ..launch import program_index


@triton.jit(do_not_specialize=["segments", "tokens"])
def hopper_prepare_kernel(
    out: tl.tensor,
    grad_out: tl.tensor,
    lse: tl.tensor,
    statistics: tl.tensor,
    sums: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes each row's log sum and then its out . grad_out, and clears the sums."""
    block = program_index(0)
    head = block % HEADS
    _, start, length, first = find_block(cu_seqlens, segments, block // HEADS, STEP)
    if first >= length:
        return
    offsets, live = tile((start * HEADS + head) * SIZE, first, length, HEADS * SIZE, STEP, SIZE, SIZE, True)
    outputs, grads = tl.load(out + offsets, live, 0.0), tl.load(grad_out + offsets, live, 0.0)
    rows = first + tl.arange(0, STEP)
    statistics += 2 * block * STEP + tl.arange(0, STEP)
    tl.store(statistics, tl.load(lse + head * tokens + start + rows, rows < length, float("inf")))
    tl.store(statistics + STEP, tl.sum(outputs.to(tl.float32) * grads.to(tl.float32), 1))
    tl.store(sums + block * STEP * SIZE + tl.arange(0, STEP * SIZE), 0.0)


@triton.jit(do_not_specialize=["segments"])
def hopper_finish_kernel(
    sums: tl.tensor,
    grad_q: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Scales and rounds the sums, and puts them back from the order of `backward._by_thread` into rows."""
    block = program_index(0)
    _, start, length, first = find_block(cu_seqlens, segments, block // HEADS, STEP)
    if first >= length:
        return
    grads = (tl.load(sums + block * STEP * SIZE + tl.arange(0, STEP * SIZE)) * scale).to(
        grad_q.dtype.element_ty
    )
    grads = grads.reshape(SIZE // 8, STEP // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(STEP, SIZE)
    base = grad_q + (start * HEADS + block % HEADS) * SIZE
    at, live = tile(base, first, length, HEADS * SIZE, STEP, SIZE, SIZE, True)
    tl.store(at, grads, live)
