"""This is the backward kernel for Hopper. A program owns some keys of one head, and walks their queries.

Scores are transposed, keys by queries, so that they can be the left side of a product where they lie. The
scores' gradient also goes through shared memory, since q's gradient needs it the other way round.
One warp loads the queries into a ring, and two warp groups of 64 keys each multiply.

Where the gradients of 64 keys would fill a warp group's registers, the two share 64 keys, and each has half
of every product's columns. Both then need the other's half of the weights, which go through shared memory.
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

from ..._compat.gluon import sync_warps
from .tiles import ROWS, SWIZZLED, as_operand, barriers, causal, fetch, find_block, product_layout, store_rows


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """Flattens a product so that a thread's values lie together in fours, and a warp's in 512 bytes."""
    parts = x.reshape([x.shape[0] // 16, 2, 8, x.shape[1] // 8, 4, 2])
    return parts.permute([3, 0, 2, 4, 1, 5]).reshape([x.shape[0] * x.shape[1]])


@gluon.jit
def _place(work: gl.tuple, step: gl.tensor, HEADS: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    """Returns how many tiles a step's queries are past the diagonal, their head, and their block of sums."""
    _, _, slot, kv_head, steps, is_downward = work
    past, head = gl.where(is_downward, steps - 1 - step, step) // GROUP, kv_head * GROUP + step % GROUP
    return past, head, (slot + past) * HEADS + head


@gluon.jit
def _load(
    sources: gl.tuple, ring: gl.tuple, work: gl.tuple, HEADS: gl.constexpr, GROUP: gl.constexpr
) -> None:
    """Loads each step's queries, their outputs' gradients and their statistics."""
    q, grad_out, statistics = sources
    queries, grads, numbers, full, free = ring
    segment, first, _slot, _kv_head, steps, _is_downward = work
    STAGES: gl.constexpr = queries.shape[0]
    STEP: gl.constexpr = queries.shape[1]
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(free.index(stage), (step // STAGES + 1) & 1)
        past, head, block = _place(work, step, HEADS, GROUP)
        query, barrier = first + past * STEP, full.index(stage)
        mbarrier.expect(barrier, STEP * (4 * queries.shape[2] + 8))
        fetch(q, segment, query, head, barrier, queries.index(stage))
        fetch(grad_out, segment, query, head, barrier, grads.index(stage))
        for kind in gl.static_range(2):
            at = (2 * block + kind) * STEP
            tma.async_copy_global_to_shared(statistics, [at], barrier, numbers.index(2 * stage + kind))


@gluon.jit
def _end_last_step(free: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """Waits until every warp has finished with the last step's tiles, which may then be overwritten."""
    sync_warps()
    mbarrier.arrive(free.index((step + free.shape[0] - 1) % free.shape[0]), pred=step > 0)


@gluon.jit
def _walk(
    outputs: gl.tuple,
    tiles: gl.tuple,
    ring: gl.tuple,
    work: gl.tuple,
    scales: gl.tuple,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    grad_k, grad_v, sums = outputs
    own, loaded, passed = tiles
    all_queries, all_grads, numbers, full, free = ring
    segment, first, slot, kv_head, steps, _is_downward = work
    scale, scale2 = scales
    KV_HEADS: gl.constexpr = HEADS // GROUP
    OWN: gl.constexpr = own.shape[1]
    SHARES_KEYS: gl.constexpr = OWN == ROWS
    STAGES: gl.constexpr = all_queries.shape[0]
    STEP: gl.constexpr = all_queries.shape[1]
    SIZE: gl.constexpr = own.shape[2]
    SCORES: gl.constexpr = product_layout(OWN, STEP, 8)
    RESULT: gl.constexpr = product_layout(OWN, SIZE, 8)
    key_result = gl.zeros([OWN, SIZE], gl.float32, RESULT)
    value_result = gl.zeros([OWN, SIZE], gl.float32, RESULT)
    blank = gl.zeros([OWN, STEP], gl.float32, SCORES)
    query_blank = gl.zeros([STEP, SIZE], gl.float32, product_layout(STEP, SIZE, 8))
    mbarrier.wait(loaded.index(0), 0)
    for step in range(steps):
        stage = step % STAGES
        past, _head, block = _place(work, step, HEADS, GROUP)
        # If the compiler could tell that this is 0, it would keep these tiles' addresses, and spill.
        zero = (slot + step) >> 31
        keys, values, passed_grad = own.index(zero), own.index(zero + 1), passed.index(zero)
        queries, grads = all_queries.index(stage), all_grads.index(stage)
        mbarrier.wait(full.index(stage), (step // STAGES) & 1)
        dots = warpgroup_mma(keys, queries.permute((1, 0)), blank, use_acc=False, is_async=True)
        grad_weights = warpgroup_mma(values, grads.permute((1, 0)), blank, use_acc=False, is_async=True)
        if SHARES_KEYS:
            _end_last_step(free, step)
        row_lse = numbers.index(2 * stage).load(gl.SliceLayout(0, SCORES))
        dots = warpgroup_mma_wait(1, deps=[dots]) * scale2 - row_lse[None, :]
        if past * STEP < OWN:
            dots = causal(dots, -past * STEP, True)
        weights = gl.exp2(dots)
        shift = numbers.index(2 * stage + 1).load(gl.SliceLayout(0, SCORES))
        if SHARES_KEYS:
            passed.index(zero + 1).store(weights.to(own.dtype))
        grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
        grad_dots = (weights * (grad_weights - shift[None, :])).to(own.dtype)
        if not SHARES_KEYS:
            value_result = warpgroup_mma(
                as_operand(weights, own.dtype, RESULT), grads, value_result, is_async=True
            )
            _end_last_step(free, step)
        passed_grad.store(grad_dots)
        fence_async_shared()
        sync_warps()
        query_result = warpgroup_mma(
            passed_grad.permute((1, 0)), keys, query_blank, use_acc=False, is_async=True
        )
        if SHARES_KEYS:
            key_result = warpgroup_mma(passed_grad, queries, key_result, is_async=True)
            value_result = warpgroup_mma(passed.index(zero + 1), grads, value_result, is_async=True)
        else:
            key_result = warpgroup_mma(
                as_operand(grad_dots, own.dtype, RESULT), queries, key_result, is_async=True
            )
        share = _by_thread(warpgroup_mma_wait(2 if SHARES_KEYS else 1, deps=[query_result]))
        at = sums + block.to(gl.int64) * (STEP * SIZE) + gl.arange(0, STEP * SIZE, share.type.layout)
        gl.atomic_add(at, share, sem="relaxed")
        key_result, value_result = warpgroup_mma_wait(0, deps=[key_result, value_result])

    start, length = segment
    base = ((start + first).to(gl.int64) * KV_HEADS + kv_head) * SIZE
    store_rows(grad_k + base, key_result * scale, length - first, KV_HEADS * SIZE)
    store_rows(grad_v + base, value_result, length - first, KV_HEADS * SIZE)


@gluon.jit(do_not_specialize=["segments", "wave"])
def hopper_backward_kernel(
    grad_k: gl.tensor,
    grad_v: gl.tensor,
    sums: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    cu_seqlens: gl.tensor,
    segments: gl.tensor,
    wave: gl.tensor,
    scale: gl.tensor,
    scale2: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """`wave` programs run at once. Waves walk down and up in turn, so that they share tiles in the cache."""
    KV_HEADS: gl.constexpr = HEADS // GROUP
    OWN: gl.constexpr = k.block_shape[2]
    STEP: gl.constexpr = q.block_shape[2]
    SIZE: gl.constexpr = k.block_shape[3]
    STAGES: gl.constexpr = 2 if OWN == ROWS else 3  # Shared memory holds no more.
    kv_head = gl.program_id(0) % KV_HEADS
    index, start, length, first = find_block(cu_seqlens, segments, gl.program_id(0) // KV_HEADS, OWN)
    if first >= length:
        return
    own, loaded = gl.allocate_shared_memory(q.dtype, [2, OWN, SIZE], SWIZZLED), barriers(1, 1)
    passed = gl.allocate_shared_memory(q.dtype, [2 if OWN == ROWS else 1, OWN, STEP], SWIZZLED)
    ring = (
        gl.allocate_shared_memory(q.dtype, [STAGES, STEP, SIZE], SWIZZLED),
        gl.allocate_shared_memory(q.dtype, [STAGES, STEP, SIZE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, STEP], statistics.layout),
        barriers(STAGES, 1),
        barriers(STAGES, 1),
    )
    fence_async_shared()
    sync_warps()
    mbarrier.expect(loaded.index(0), 4 * OWN * SIZE)
    fetch(k, (start, length), first, kv_head, loaded.index(0), own.index(0))
    fetch(v, (start, length), first, kv_head, loaded.index(0), own.index(1))
    slot, steps = start // STEP + index + first // STEP, gl.cdiv(length - first, STEP) * GROUP
    work = ((start, length), first, slot, kv_head, steps, gl.program_id(0) // wave % 2 == 0)
    outputs, tiles = (grad_k, grad_v, sums), (own, loaded, passed)
    gl.warp_specialize(
        [
            (_walk, (outputs, tiles, ring, work, (scale, scale2), HEADS, GROUP)),
            (_load, ((q, grad_out, statistics), ring, work, HEADS, GROUP)),
        ],
        [1],
        [24],
    )
