"""These kernels compute the gradients for all chunks at once, given the states and the states' gradients.

On Hopper, Triton 3.4 to 3.7.0 can miscompile a product whose operand is another product, transposed. So each
(tokens, tokens) matrix is computed the way round in which it is used.
"""

import triton
import triton.language as tl

from ..attention_tiles import add_product, find_block, pairs
from ..launch import program_index
from .steps import (
    FROM_START,
    SLOPE,
    STEP,
    TO_END,
    WRITES,
    decays_between,
    factor,
    load_part,
    part_of,
    state_tile,
    whole_decay,
)


@triton.jit(do_not_specialize=["segments"])
def mamba_heads_backward_kernel(
    x: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a_log: tl.tensor,
    skip: tl.tensor,
    dout: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dx: tl.tensor,
    ddt: tl.tensor,
    partial: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes the gradients of x and dt. `partial` takes each chunk's share of those of the three weights."""
    PARTS: tl.constexpr = (SIZE + TILE - 1) // TILE
    STATE_PARTS: tl.constexpr = (STATE + TILE - 1) // TILE
    chunk = program_index(0)
    head = chunk % HEADS
    partial += chunk // HEADS * 3 * HEADS + head
    _segment, start, length, first = find_block(cu_seqlens, segments, chunk // HEADS, TILE)
    if first >= length:
        tl.store(partial, 0.0)
        tl.store(partial + HEADS, 0.0)
        tl.store(partial + 2 * HEADS, 0.0)
        return
    start, tokens, token = start + first, length - first, tl.arange(0, TILE)
    x += start * ROW + head * SIZE
    dx += start * ROW + head * SIZE
    dout += (start * HEADS + head) * SIZE
    b += start * ROW + head // GROUP * STATE
    c += start * ROW + head // GROUP * STATE

    # Few programs fit a multiprocessor, so each wait for memory shows. Small loads share the first one.
    rate, through = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(skip + head).to(tl.float32)
    step, fade = factor(factors, chunk, STEP, TILE), whole_decay(factors, chunk, TILE)
    from_start, to_end = factor(factors, chunk, FROM_START, TILE), factor(factors, chunk, TO_END, TILE)
    blank = tl.zeros((TILE, TILE), tl.float32)
    dstep, dlogs = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    dskip = tl.zeros((TILE,), tl.float32)
    for part in range(PARTS):
        values = load_part(x, tokens, part, ROW, SIZE, TILE)
        dy = load_part(dout, tokens, part, HEADS * SIZE, SIZE, TILE)
        scores, dvalues, read, dfade = blank, blank, blank, tl.zeros((TILE,), tl.float32)
        for state_part in range(STATE_PARTS):
            places = load_part(b, tokens, state_part, ROW, STATE, TILE)
            asks = load_part(c, tokens, state_part, ROW, STATE, TILE)
            state = tl.load(state_tile(states, chunk, part, state_part, SIZE, STATE, TILE))
            dstate = tl.load(state_tile(dstates, chunk, part, state_part, SIZE, STATE, TILE))
            dfade += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
            scores += pairs(places, asks)
            dvalues += pairs(places, dstate)
            read += pairs(asks, state)
        # What the tokens read from the state that enters, and what they write to the one that leaves.
        reads = tl.sum(read * dy.to(tl.float32), 1) * from_start
        writes = tl.sum(dvalues * values.to(tl.float32), 1) * to_end

        # What passes between the chunk's own tokens. The token that writes has the row.
        scores *= decays_between(factors, chunk, True, TILE)
        dvalues = dvalues * (to_end * step)[:, None] + dy.to(tl.float32) * through
        offsets, live = part_of(tokens, part, ROW, SIZE, TILE)
        tl.store(dx + offsets, add_product(scores * step[:, None], dy, dvalues), live)
        dscores = pairs(values, dy)
        dskip += tl.sum(tl.where(token[:, None] == token[None, :], dscores, 0.0), 1)
        dscores *= scores
        dstep += tl.sum(dscores, 1) + writes
        # A token's decay weighs each pair that starts before it and ends with or after it. These are summed
        # directly: as a difference of the rows' and the columns' sums, small ones would drown.
        is_reached = token[:, None] >= token[None, :]
        reached = tl.where(is_reached, 1.0, 0.0).to(dy.dtype)
        if dy.dtype == tl.float16:  # Under a loss scale, it has no room for them without the steps.
            from_there = add_product(dscores * step[:, None], reached, blank)
        else:
            from_there = add_product(dscores, reached, blank) * step[:, None]
        # It also weighs what that token and later ones read, what earlier ones write, and the state itself.
        weighed = tl.where(is_reached, reads[:, None], from_there + (writes * step)[:, None])
        dlogs += tl.sum(weighed, 0) + tl.sum(dfade) * fade

    dlogs *= rate
    dgates = (dstep + dlogs) * factor(factors, chunk, SLOPE, TILE)
    # Loaded again, since the steps would hold 16 registers until here.
    tl.store(partial, tl.sum(dlogs * factor(factors, chunk, STEP, TILE)))
    tl.store(ddt + (start + token) * HEADS + head, dgates, token < tokens)
    tl.store(partial + HEADS, tl.sum(dgates))
    tl.store(partial + 2 * HEADS, tl.sum(dskip))


@triton.jit(do_not_specialize=["segments"])
def mamba_shared_backward_kernel(
    x: tl.tensor,
    other: tl.tensor,
    dout: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    shares: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    OF_B: tl.constexpr,
    SUMMED: tl.constexpr,
    STAGES: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes what SUMMED neighbouring heads give to C's gradient, from B as `other` and from the states.

    With OF_B it writes what they give to B's, from C and from the states' gradients.
    """
    STATE_PARTS: tl.constexpr = (STATE + TILE - 1) // TILE
    SHARES: tl.constexpr = HEADS // SUMMED
    WEIGHTS: tl.constexpr = WRITES if OF_B else FROM_START
    state_part, owner = tl.program_id(0) % STATE_PARTS, program_index(0) // STATE_PARTS
    share, slot = owner % SHARES, owner // SHARES
    _segment, start, length, first = find_block(cu_seqlens, segments, slot, TILE)
    if first >= length:
        return
    start, tokens = start + first, length - first
    total, dscores = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for number in tl.range(SUMMED, num_stages=STAGES):
        head = share * SUMMED + number
        chunk, products = slot * HEADS + head, tl.zeros((TILE, TILE), tl.float32)
        weights, step = factor(factors, chunk, WEIGHTS, TILE), factor(factors, chunk, STEP, TILE)
        for part in range((SIZE + TILE - 1) // TILE):
            values = load_part(x + start * ROW + head * SIZE, tokens, part, ROW, SIZE, TILE)
            dy = load_part(dout + (start * HEADS + head) * SIZE, tokens, part, HEADS * SIZE, SIZE, TILE)
            state = tl.load(state_tile(states, chunk, part, state_part, SIZE, STATE, TILE))
            own, others = (values, dy) if OF_B else (dy, values)
            products += pairs(own, others)
            # The weights follow the product. A tile that is also read into registers cannot be loaded ahead.
            total += tl.dot(own, state, input_precision="ieee") * weights[:, None]
        products *= step[:, None] if OF_B else step[None, :]
        dscores += products * decays_between(factors, chunk, OF_B, TILE)
    other += start * ROW + share * SUMMED // GROUP * STATE
    total = add_product(dscores, load_part(other, tokens, state_part, ROW, STATE, TILE), total)
    offsets, live = part_of(tokens, state_part, SHARES * STATE, STATE, TILE)
    tl.store(shares + (start * SHARES + share) * STATE + offsets, total, live)
