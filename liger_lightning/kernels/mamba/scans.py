"""One kernel carries the state, or its gradient, from chunk to chunk. The other makes the output from it."""

import triton
import triton.language as tl

from ..attention_tiles import add_product, find_block, pairs
from ..forks import first_state, hand_on, own_tile
from ..launch import program_index
from .steps import (
    FROM_START,
    STEP,
    WRITES,
    decays_between,
    factor,
    load_part,
    part_of,
    state_tile,
    whole_decay,
)


@triton.jit
def mamba_states_kernel(
    values: tl.tensor,
    keys: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    signals: tl.tensor,
    handed: tl.tensor,
    REVERSED: tl.constexpr,
    STAGES: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Stores the state that enters each chunk, from x and B. A program owns one tile of one head's state.

    If REVERSED, it stores the gradient of the state that leaves each chunk, from the output's gradient and C.
    """
    PARTS: tl.constexpr = (SIZE + TILE - 1) // TILE
    STATE_PARTS: tl.constexpr = (STATE + TILE - 1) // TILE
    VALUES_ROW: tl.constexpr = HEADS * SIZE if REVERSED else ROW
    WEIGHTS: tl.constexpr = FROM_START if REVERSED else WRITES
    EACH: tl.constexpr = HEADS * PARTS * STATE_PARTS
    own = own_tile(nodes, signals, EACH, REVERSED)
    state_part, part = (own % STATE_PARTS).to(tl.int32), (own // STATE_PARTS % PARTS).to(tl.int32)
    owner = own // (PARTS * STATE_PARTS)
    head, segment = owner % HEADS, owner // HEADS
    start = tl.load(cu_seqlens + segment)
    length = tl.load(cu_seqlens + segment + 1) - start
    first_chunk, chunks = (start // TILE + segment) * HEADS + head, tl.cdiv(length, TILE)
    values += start.to(tl.int64) * VALUES_ROW + head * SIZE
    keys += start.to(tl.int64) * ROW + head // GROUP * STATE
    # The values are loaded as (values, tokens), so that no product takes a computed operand transposed.
    value, token = part * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    state = first_state(nodes, signals, handed, own, EACH, REVERSED, TILE, TILE)
    for done in tl.range(chunks, num_stages=STAGES):
        number = chunks - 1 - done if REVERSED else done
        chunk, first, tokens = (
            first_chunk + number * HEADS,
            tl.cast(number, tl.int64) * TILE,
            length - number * TILE,
        )
        fade, weights = whole_decay(factors, chunk, TILE), factor(factors, chunk, WEIGHTS, TILE)
        live = token < tokens
        if SIZE % TILE:
            live &= value < SIZE
        written = tl.load(values + first * VALUES_ROW + (token * VALUES_ROW + value), live, 0.0)
        places = load_part(keys + first * ROW, tokens, state_part, ROW, STATE, TILE)
        tl.store(state_tile(states, chunk, part, state_part, SIZE, STATE, TILE), state)
        state = add_product(written.to(tl.float32) * weights[None, :], places, state * fade)
    hand_on(nodes, signals, handed, own, state, EACH, REVERSED)


@triton.jit(do_not_specialize=["segments"])
def mamba_output_kernel(
    x: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    skip: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (SIZE + TILE - 1) // TILE
    chunk, part = program_index(0) // PARTS, tl.program_id(0) % PARTS
    head = chunk % HEADS
    _segment, start, length, first = find_block(cu_seqlens, segments, chunk // HEADS, TILE)
    if first >= length:
        return
    start, tokens = start + first, length - first
    b += start * ROW + head // GROUP * STATE
    c += start * ROW + head // GROUP * STATE
    # These loads come first, so that they share one wait for memory.
    values = load_part(x + start * ROW + head * SIZE, tokens, part, ROW, SIZE, TILE)
    from_start, through = factor(factors, chunk, FROM_START, TILE), tl.load(skip + head).to(tl.float32)
    scores, y = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for state_part in range((STATE + TILE - 1) // TILE):
        asks = load_part(c, tokens, state_part, ROW, STATE, TILE)
        places = load_part(b, tokens, state_part, ROW, STATE, TILE)
        state = tl.load(state_tile(states, chunk, part, state_part, SIZE, STATE, TILE))
        scores += pairs(asks, places)
        y += pairs(asks, state)
    scores *= decays_between(factors, chunk, False, TILE) * factor(factors, chunk, STEP, TILE)[None, :]
    y = add_product(scores, values, y * from_start[:, None]) + values.to(tl.float32) * through
    offsets, live = part_of(tokens, part, HEADS * SIZE, SIZE, TILE)
    tl.store(out + (start * HEADS + head) * SIZE + offsets, y, live)
