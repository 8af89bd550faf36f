"""These are attention's backward kernels.

Each rebuilds the softmax weights from the log sums that forward saved.
"""

import triton
import triton.language as tl

from .attention_tiles import VARYING, add_product, biased, capped, columns_of, find_block, pairs, tile
from .launch import program_index


@triton.jit(do_not_specialize=VARYING)
def _attention_queries_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_q: tl.tensor,
    lse: tl.tensor,
    statistics: tl.tensor,
    shifts: tl.tensor,
    cu_seqlens: tl.tensor,
    columns: tl.tensor,
    slopes: tl.tensor,
    segments: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    scale2: tl.tensor,
    cap: tl.tensor,
    Q_ROW: tl.constexpr,
    K_ROW: tl.constexpr,
    V_ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes q's gradient, and each row's log sum and out . grad_out in whole slots for the keys' kernel."""
    program = tl.num_programs(0) - 1 - program_index(0)
    head = program % HEADS
    _segment, start, length, first = find_block(cu_seqlens, segments, program // HEADS, OWN)
    if first >= length:
        return
    k += start * K_ROW + head // GROUP * SIZE
    v += start * V_ROW + head // GROUP * SIZE
    at, live = tile(q + start * Q_ROW + head * SIZE, first, length, Q_ROW, OWN, SIZE, WIDTH, True)
    queries = tl.load(at, live, 0.0)
    offsets, live = tile((start * HEADS + head) * SIZE, first, length, HEADS * SIZE, OWN, SIZE, WIDTH, True)
    grads = tl.load(grad_out + offsets, live, 0.0)
    rows, places = first + tl.arange(0, OWN), columns_of(columns, start, first, length, OWN)
    shift = tl.sum(tl.load(out + offsets, live, 0.0).to(tl.float32) * grads.to(tl.float32), 1)
    row_lse = tl.load(lse + head * tokens + start + rows, rows < length, float("inf"))
    slots = (tokens // OWN + segments).to(tl.int64)
    statistics += (2 * head * slots + program // HEADS) * OWN + tl.arange(0, OWN)
    tl.store(statistics, row_lse)
    tl.store(statistics + slots * OWN, shift)
    if shifts is not None:  # For the sinks' gradient.
        tl.store(shifts + head * tokens + start + rows, shift, rows < length)
    slope = 0.0 if slopes is None else tl.load(slopes + head) / scale
    oldest = 0 if window is None else tl.maximum(first - window + 1, 0) // STEP * STEP

    result = tl.zeros((OWN, WIDTH), tl.float32)
    for DIAGONAL in tl.static_range(2):
        end = tl.minimum(first + OWN, length) if DIAGONAL else first
        for key in range(first if DIAGONAL else oldest, end, STEP):
            keys_at, keys_live = tile(k, key, length, K_ROW, STEP, SIZE, WIDTH, DIAGONAL)
            values_at, _ = tile(v, key, length, V_ROW, STEP, SIZE, WIDTH, DIAGONAL)
            keys = tl.load(keys_at, keys_live, 0.0)
            dots = pairs(queries, keys)
            grad_weights = pairs(grads, tl.load(values_at, keys_live, 0.0))
            distance = places[:, None] - columns_of(columns, start, key, length, STEP)[None, :]
            if cap is not None:
                dots, rise = capped(dots, cap)
            dots = biased(dots, distance, slopes, slope, window)
            if DIAGONAL:
                dots = tl.where((rows - key)[:, None] >= tl.arange(0, STEP)[None, :], dots, -float("inf"))
            weights = tl.exp2(dots * scale2 - row_lse[:, None])
            if cap is not None:
                weights *= rise
            result = add_product(weights * (grad_weights - shift[:, None]), keys, result)

    at, live = tile(
        grad_q + (start * HEADS + head) * SIZE, first, length, HEADS * SIZE, OWN, SIZE, WIDTH, True
    )
    tl.store(at, (result * scale).to(grad_q.dtype.element_ty), live)


@triton.jit(do_not_specialize=VARYING)
def _attention_keys_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad_out: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    statistics: tl.tensor,
    cu_seqlens: tl.tensor,
    columns: tl.tensor,
    slopes: tl.tensor,
    segments: tl.tensor,
    tokens: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    scale2: tl.tensor,
    cap: tl.tensor,
    Q_ROW: tl.constexpr,
    K_ROW: tl.constexpr,
    V_ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    SLOT: tl.constexpr,
) -> None:
    """Scores are transposed here, keys by queries, so that no product needs a transposed left side."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    kv_head = program_index(0) % KV_HEADS
    segment, start, length, first = find_block(cu_seqlens, segments, program_index(0) // KV_HEADS, OWN)
    if first >= length:
        return
    at, live = tile(k + start * K_ROW + kv_head * SIZE, first, length, K_ROW, OWN, SIZE, WIDTH, True)
    keys = tl.load(at, live, 0.0)
    at, live = tile(v + start * V_ROW + kv_head * SIZE, first, length, V_ROW, OWN, SIZE, WIDTH, True)
    values = tl.load(at, live, 0.0)
    own, places = first + tl.arange(0, OWN), columns_of(columns, start, first, length, OWN)
    slots = (tokens // SLOT + segments).to(tl.int64)
    newest = length if window is None else tl.minimum(first + OWN + window - 1, length)

    key_result, value_result = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        slope = 0.0 if slopes is None else tl.load(slopes + head) / scale
        head_q, head_grads = q + start * Q_ROW + head * SIZE, grad_out + (start * HEADS + head) * SIZE
        lse = statistics + (2 * head * slots + start // SLOT + segment) * SLOT
        for PAST in tl.static_range(2):
            end = newest if PAST else tl.minimum(first + OWN, length)
            for query in range(first + OWN if PAST else first, end, STEP):
                rows = tl.multiple_of(query, STEP) + tl.arange(0, STEP)
                queries_at, rows_live = tile(head_q, query, length, Q_ROW, STEP, SIZE, WIDTH, True)
                grads_at, _ = tile(head_grads, query, length, HEADS * SIZE, STEP, SIZE, WIDTH, True)
                queries, grads = tl.load(queries_at, rows_live, 0.0), tl.load(grads_at, rows_live, 0.0)
                row_lse, shift = tl.load(lse + rows), tl.load(lse + slots * SLOT + rows)
                dots = pairs(keys, queries)
                distance = columns_of(columns, start, query, length, STEP)[None, :] - places[:, None]
                if cap is not None:
                    dots, rise = capped(dots, cap)
                dots = biased(dots, distance, slopes, slope, window)
                if not PAST:
                    dots = tl.where(
                        (own - query)[:, None] <= tl.arange(0, STEP)[None, :], dots, -float("inf")
                    )
                weights = tl.exp2(dots * scale2 - row_lse[None, :])
                value_result = add_product(weights, grads, value_result)
                grad_weights = pairs(values, grads)
                if cap is not None:
                    weights *= rise
                key_result = add_product(weights * (grad_weights - shift[None, :]), queries, key_result)

    base = (start * KV_HEADS + kv_head) * SIZE
    offsets, live = tile(base, first, length, KV_HEADS * SIZE, OWN, SIZE, WIDTH, True)
    tl.store(grad_k + offsets, (key_result * scale).to(grad_k.dtype.element_ty), live)
    tl.store(grad_v + offsets, value_result.to(grad_v.dtype.element_ty), live)
