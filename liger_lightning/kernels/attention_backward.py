"""These are attention's backward kernels.

Each rebuilds the softmax weights from the log sums that forward saved.
"""

import triton
import triton.language as tl

from .attention_tiles import (
    END_VISIT,
    FIRST_VISIT,
    LEVELS,
    OFFSET,
    VARYING,
    add_product,
    biased,
    capped,
    columns_of,
    find_block,
    node_field,
    pairs,
    seen_segment,
    span,
    tile,
)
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
    nodes: tl.tensor,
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
    segment, start, length, first = find_block(cu_seqlens, segments, program // HEADS, OWN)
    if first >= length:
        return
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

    result = tl.zeros((OWN, WIDTH), tl.float32)
    node = segment
    for _level in range(1 if nodes is None else node_field(nodes, segment, LEVELS)):
        keys_start, keys_length, ahead, edge, last, node = seen_segment(
            cu_seqlens, nodes, segment, node, start, length, first, rows, STEP
        )
        reach, shifted = first + ahead, places if nodes is None else places + ahead.to(tl.float32)
        head_k = k + (keys_start * K_ROW + head // GROUP * SIZE)
        head_v = v + (keys_start * V_ROW + head // GROUP * SIZE)
        oldest = 0 if window is None else tl.maximum(reach - window + 1, 0) // STEP * STEP
        for DIAGONAL in tl.static_range(2):
            end = tl.minimum(reach + OWN, keys_length) if DIAGONAL else edge
            for key in range(edge if DIAGONAL else oldest, end, STEP):
                keys_at, keys_live = tile(head_k, key, keys_length, K_ROW, STEP, SIZE, WIDTH, DIAGONAL)
                values_at, _ = tile(head_v, key, keys_length, V_ROW, STEP, SIZE, WIDTH, DIAGONAL)
                keys = tl.load(keys_at, keys_live, 0.0)
                dots = pairs(queries, keys)
                grad_weights = pairs(grads, tl.load(values_at, keys_live, 0.0))
                distance = shifted[:, None] - columns_of(columns, start, key, length, STEP)[None, :]
                if cap is not None:
                    dots, rise = capped(dots, cap)
                dots = biased(dots, distance, slopes, slope, window)
                if DIAGONAL:
                    dots = tl.where((last - key)[:, None] >= tl.arange(0, STEP)[None, :], dots, -float("inf"))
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
    visits: tl.tensor,
    cu_visits: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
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
    MEMBERS: tl.constexpr,
) -> None:
    """Scores are transposed here, keys by queries, so that no product needs a transposed left side.

    A program sums over MEMBERS query heads, and the outputs have a head for each such part of a group.
    In a prefix tree, a program takes the queries of one visit, and writes a partial sum to that visit's rows.
    """
    PARTS: tl.constexpr = HEADS // MEMBERS
    part, slot = program_index(0) % PARTS, program_index(0) // PARTS
    kv_head = part // (GROUP // MEMBERS)
    if nodes is None:
        visit, place, length, first = find_block(cu_seqlens, segments, slot, OWN)
    else:
        visit, place, length, first = find_block(cu_visits, 2 * segments, slot, OWN)
    if first >= length:
        return
    segment = visit if nodes is None else tl.load(visits + 4 * visit)
    start = place if nodes is None else tl.load(cu_seqlens + segment).to(tl.int64)
    at, live = tile(k + start * K_ROW + kv_head * SIZE, first, length, K_ROW, OWN, SIZE, WIDTH, True)
    keys = tl.load(at, live, 0.0)
    at, live = tile(v + start * V_ROW + kv_head * SIZE, first, length, V_ROW, OWN, SIZE, WIDTH, True)
    values = tl.load(at, live, 0.0)
    own, places = first + tl.arange(0, OWN), columns_of(columns, start, first, length, OWN)
    slots = (tokens // SLOT + segments).to(tl.int64)

    key_result, value_result = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for number in range(1 if nodes is None else tl.load(visits + 4 * visit + 2)):
        if nodes is None:
            node, rows_start, rows_length, shifted = segment, start, length, places
            diagonal, past, reach = first, first + OWN, first + OWN
        else:
            node = tl.load(visits + 4 * visit + 1) + number
            rows_start, rows_length = span(cu_seqlens, node)
            ahead = node_field(nodes, node, OFFSET) - node_field(nodes, segment, OFFSET)
            # A descendant's queries all come after these keys, so it has no diagonal.
            diagonal, past = tl.where(node == segment, first, 0), tl.where(node == segment, first + OWN, 0)
            reach, shifted = first + OWN - ahead, places - ahead.to(tl.float32)
        newest = rows_length if window is None else tl.minimum(reach + window - 1, rows_length)
        for PAST in tl.static_range(2):
            low = past if PAST else diagonal
            end = newest if PAST else tl.minimum(past, rows_length)
            # The heads take turns within one loop, since each loop begins with a wait for memory.
            for turn in range(tl.cdiv(end - low, STEP) * MEMBERS):
                query, head = low + turn // MEMBERS * STEP, part * MEMBERS + turn % MEMBERS
                slope = 0.0 if slopes is None else tl.load(slopes + head) / scale
                head_q = q + rows_start * Q_ROW + head * SIZE
                head_grads = grad_out + (rows_start * HEADS + head) * SIZE
                lse = statistics + (2 * head * slots + rows_start // SLOT + node) * SLOT
                rows = tl.multiple_of(query, STEP) + tl.arange(0, STEP)
                queries_at, rows_live = tile(head_q, query, rows_length, Q_ROW, STEP, SIZE, WIDTH, True)
                grads_at, _ = tile(head_grads, query, rows_length, HEADS * SIZE, STEP, SIZE, WIDTH, True)
                queries, grads = tl.load(queries_at, rows_live, 0.0), tl.load(grads_at, rows_live, 0.0)
                row_lse, shift = tl.load(lse + rows), tl.load(lse + slots * SLOT + rows)
                dots = pairs(keys, queries)
                distance = columns_of(columns, start, query, length, STEP)[None, :] - shifted[:, None]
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

    offsets, live = tile((place * PARTS + part) * SIZE, first, length, PARTS * SIZE, OWN, SIZE, WIDTH, True)
    tl.store(grad_k + offsets, (key_result * scale).to(grad_k.dtype.element_ty), live)
    tl.store(grad_v + offsets, value_result.to(grad_v.dtype.element_ty), live)


@triton.jit(do_not_specialize=["segments"])
def _attention_sum_visits_kernel(
    key_parts: tl.tensor,
    value_parts: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    visits: tl.tensor,
    cu_visits: tl.tensor,
    segments: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds up the fp32 sums that the visits of a prefix tree's node have left, in their order."""
    head = program_index(0) % HEADS
    segment, start, length, first = find_block(cu_seqlens, segments, program_index(0) // HEADS, ROWS)
    if first >= length:
        return
    offsets, live = tile(head * SIZE, first, length, HEADS * SIZE, ROWS, SIZE, WIDTH, True)
    key_total, value_total = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for listed in range(node_field(nodes, segment, FIRST_VISIT), node_field(nodes, segment, END_VISIT)):
        place = tl.load(cu_visits + tl.load(visits + 4 * listed + 3)).to(tl.int64) * HEADS * SIZE
        key_total += tl.load(key_parts + place + offsets, live, 0.0)
        value_total += tl.load(value_parts + place + offsets, live, 0.0)
    tl.store(grad_k + start * HEADS * SIZE + offsets, key_total.to(grad_k.dtype.element_ty), live)
    tl.store(grad_v + start * HEADS * SIZE + offsets, value_total.to(grad_v.dtype.element_ty), live)
