"""This is the forward kernel for Hopper. A program stays on its multiprocessor and takes block after block.

One warp loads the tiles, into rings of two. Each of two or three warp groups has 64 of the block's queries,
and walks the keys from the diagonal back. A tile has two barriers: `full` once loaded, and `free` once read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .tiles import (
    ROWS,
    SWIZZLED,
    as_operand,
    barriers,
    causal,
    fetch,
    find_block,
    product_layout,
    release,
    store_rows,
)


@gluon.jit
def _ring(like: tma.tensor_descriptor, COUNT: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    tiles = gl.allocate_shared_memory(like.dtype, [COUNT, like.block_shape[2], like.block_shape[3]], SWIZZLED)
    return tiles, barriers(COUNT, 1), barriers(COUNT, READERS)


@gluon.jit
def _fill(
    ring: gl.tuple,
    number: gl.tensor,
    source: tma.tensor_descriptor,
    segment: gl.tuple,
    first: gl.tensor,
    head: gl.tensor,
) -> None:
    """Loads the ring's tile of this number, when the one that had its place has been read."""
    tiles, full, free = ring
    place = number % tiles.shape[0]
    mbarrier.wait(free.index(place), (number // tiles.shape[0] + 1) & 1)
    mbarrier.expect(full.index(place), 2 * tiles.shape[1] * tiles.shape[2])
    fetch(source, segment, first, head, full.index(place), tiles.index(place))


@gluon.jit
def _take(ring: gl.tuple, number: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits for the ring's tile of this number, and returns it."""
    tiles, full, _ = ring
    mbarrier.wait(full.index(number % tiles.shape[0]), (number // tiles.shape[0]) & 1)
    return tiles.index(number % tiles.shape[0])


@gluon.jit
def _give_back(ring: gl.tuple, number: gl.tensor) -> None:
    tiles, _, free = ring
    release(free.index(number % tiles.shape[0]))


@gluon.jit
def _block(batch: gl.tuple, turn: gl.tensor, HEADS: gl.constexpr, OWN: gl.constexpr) -> gl.tuple:
    """Returns the head, the segment's start and length, and the first query of this turn's block.

    Late queries see the most keys, so they go first. The programs choose in snake order, to get equal work.
    """
    cu_seqlens, segments, tokens = batch
    programs, program = gl.num_programs(0), gl.program_id(0)
    block = turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)
    slot = tokens // OWN + segments - 1 - block // HEADS
    _, start, length, first = find_block(cu_seqlens, segments, slot, OWN)
    return block % HEADS, start, gl.where(slot < 0, first, length), first


@gluon.jit
def _load(
    sources: gl.tuple,
    rings: gl.tuple,
    batch: gl.tuple,
    turns: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    q, k, v = sources
    queries, keys, values = rings
    PARTS: gl.constexpr = queries[0].shape[0]
    STEP: gl.constexpr = keys[0].shape[1]
    blocks, number = 0, 0
    for turn in range(turns):
        head, start, length, first = _block(batch, turn, HEADS, PARTS * ROWS)
        if first < length:
            segment, top = (start, length), (gl.minimum(first + PARTS * ROWS, length) - 1) // STEP
            for back in range(top + 1):
                _fill(keys, number, k, segment, (top - back) * STEP, head // GROUP)
                if back == 0:
                    for part in gl.static_range(PARTS):
                        _fill(queries, blocks * PARTS + part, q, segment, first + part * ROWS, head)
                _fill(values, number, v, segment, (top - back) * STEP, head // GROUP)
                number += 1
            blocks += 1


@gluon.jit
def _walk(
    queries: gl.shared_memory_descriptor,
    keys: gl.tuple,
    values: gl.tuple,
    number: gl.tensor,
    first: gl.tensor,
    steps: gl.tensor,
    scale2: gl.tensor,
) -> gl.tuple:
    """Takes the diagonal tile, which is `number` in the rings, and the `steps` tiles of earlier keys.

    Returns the result so far, the last tile's weights, which are not yet in it, and each row's peak and sum.
    """
    STEP: gl.constexpr = keys[0].shape[1]
    SIZE: gl.constexpr = keys[0].shape[2]
    RESULT: gl.constexpr = product_layout(ROWS, SIZE, 4)
    blank = gl.zeros([ROWS, STEP], gl.float32, product_layout(ROWS, STEP, 4))
    scoring = warpgroup_mma(queries, _take(keys, number).permute((1, 0)), blank, use_acc=False, is_async=True)
    diagonal = causal(warpgroup_mma_wait(0, deps=[scoring]), first - steps * STEP, False)
    _give_back(keys, number)
    peak = gl.max(diagonal, 1) * scale2
    diagonal = gl.exp2(diagonal * scale2 - peak[:, None])
    total, weights = gl.sum(diagonal, 1), as_operand(diagonal, queries.dtype, RESULT)
    result = gl.zeros([ROWS, SIZE], gl.float32, RESULT)
    _take(values, number)
    for last in range(number, number + steps):
        tile = _take(keys, last + 1).permute((1, 0))
        next_scoring = warpgroup_mma(queries, tile, blank, use_acc=False, is_async=True)
        adding = warpgroup_mma(weights, values[0].index(last % values[0].shape[0]), result, is_async=True)
        dots = warpgroup_mma_wait(1, deps=[next_scoring])
        _give_back(keys, last + 1)
        higher = gl.maximum(peak, gl.max(dots, 1) * scale2)
        fresh, fade = gl.exp2(dots * scale2 - higher[:, None]), gl.exp2(peak - higher)
        peak, total = higher, total * fade + gl.sum(fresh, 1)
        # This wait is a branch, which keeps the assembler from moving the next one above the exponents.
        _take(values, last + 1)
        result, weights = warpgroup_mma_wait(0, deps=[adding, weights])
        _give_back(values, last)
        weights = as_operand(fresh, queries.dtype, RESULT)
        result *= gl.convert_layout(fade, gl.SliceLayout(1, RESULT), assert_trivial=True)[:, None]
    return result, weights, peak, total


@gluon.jit
def _attend(
    outputs: gl.tuple,
    rings: gl.tuple,
    batch: gl.tuple,
    turns: gl.tensor,
    scale2: gl.tensor,
    HEADS: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    out, lse = outputs
    queries, keys, values = rings
    PARTS: gl.constexpr = queries[0].shape[0]
    STEP: gl.constexpr = keys[0].shape[1]
    SIZE: gl.constexpr = keys[0].shape[2]
    blocks, number = 0, 0
    for turn in range(turns):
        head, start, length, first = _block(batch, turn, HEADS, PARTS * ROWS)
        if first < length:
            top = (gl.minimum(first + PARTS * ROWS, length) - 1) // STEP
            first += PART * ROWS
            steps = gl.minimum(first // STEP, top)
            for _unseen in range(top - steps):  # These keys come after all of this group's queries.
                _take(keys, number)
                _give_back(keys, number)
                _take(values, number)
                _give_back(values, number)
                number += 1
            own = _take(queries, blocks * PARTS + PART)
            result, weights, peak, total = _walk(own, keys, values, number, first, steps, scale2)
            _give_back(queries, blocks * PARTS + PART)
            adding = warpgroup_mma(weights, _take(values, number + steps), result, is_async=True)
            result, weights = warpgroup_mma_wait(0, deps=[adding, weights])
            _give_back(values, number + steps)
            blocks, number = blocks + 1, number + steps + 1

            rows = first + gl.arange(0, ROWS, total.type.layout)
            gl.store(lse + head.to(gl.int64) * batch[2] + start + rows, peak + gl.log2(total), rows < length)
            result *= gl.convert_layout(1 / total, gl.SliceLayout(1, result.type.layout))[:, None]
            at = ((start + first).to(gl.int64) * HEADS + head) * SIZE
            store_rows(out + at, result, length - first, HEADS * SIZE)


@gluon.jit(do_not_specialize=["segments", "tokens", "turns"])
def hopper_forward_kernel(
    out: gl.tensor,
    lse: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    cu_seqlens: gl.tensor,
    segments: gl.tensor,
    tokens: gl.tensor,
    turns: gl.tensor,
    scale2: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    rings, batch = (
        (_ring(q, PARTS, 1), _ring(k, 2, PARTS), _ring(v, 2, PARTS)),
        (cu_seqlens, segments, tokens),
    )
    fence_async_shared()
    # The first role runs on the kernel's own warps. The lists give the others' warps and registers.
    if PARTS == 2:
        gl.warp_specialize(
            [
                (_attend, ((out, lse), rings, batch, turns, scale2, HEADS, gl.constexpr(0))),
                (_attend, ((out, lse), rings, batch, turns, scale2, HEADS, gl.constexpr(1))),
                (_load, ((q, k, v), rings, batch, turns, HEADS, GROUP)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_attend, ((out, lse), rings, batch, turns, scale2, HEADS, gl.constexpr(0))),
                (_attend, ((out, lse), rings, batch, turns, scale2, HEADS, gl.constexpr(1))),
                (_attend, ((out, lse), rings, batch, turns, scale2, HEADS, gl.constexpr(2))),
                (_load, ((q, k, v), rings, batch, turns, HEADS, GROUP)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
