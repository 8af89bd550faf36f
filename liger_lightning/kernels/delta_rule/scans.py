"""These kernels carry the state, or its gradient, from chunk to chunk of one segment.

A program owns STEP values of one head. It holds the state as (values, keys) and a chunk's values as (values,
tokens), so that whatever it computes is the left operand of the next product, and stays in registers.
"""

import triton
import triton.language as tl

from ..attention_tiles import add_product, pairs, tile
from ..forks import first_state, hand_on, own_tile
from .chunks import K_READS, K_WRITES, Q_READS, factor, table, whole_decay


@triton.jit
def _own_part(
    program: tl.tensor, cu_seqlens: tl.tensor, HEADS: tl.constexpr, PARTS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """Returns the program's head and part of its values, and its segment's start, length and first chunk."""
    head, segment = program // PARTS % HEADS, program // (PARTS * HEADS)
    start = tl.load(cu_seqlens + segment)
    length = tl.load(cu_seqlens + segment + 1) - start
    return head, program % PARTS, start.to(tl.int64), length, (start // CHUNK + segment) * HEADS + head


@triton.jit
def _by_value(
    first: tl.tensor,
    length: tl.tensor,
    part: tl.tensor,
    ROW: tl.constexpr,
    V_SIZE: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Returns the offsets and the mask of a chunk's part of one head, as (values, tokens)."""
    value, token = part.to(tl.int32) * STEP + tl.arange(0, STEP)[:, None], tl.arange(0, CHUNK)[None, :]
    live = token < length - first
    if V_SIZE % STEP:
        live &= value < V_SIZE
    return tl.cast(first, tl.int64) * ROW + (token * ROW + value), live


@triton.jit
def delta_scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    factors: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    signals: tl.tensor,
    handed: tl.tensor,
    V_SIZE: tl.constexpr,
    STEP: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Fills `out`; or without it, for the backward pass, each chunk's entering state and its updates."""
    PARTS: tl.constexpr = (V_SIZE + STEP - 1) // STEP
    own = own_tile(nodes, signals, HEADS * PARTS, False)
    head, part, start, length, first_chunk = _own_part(own, cu_seqlens, HEADS, PARTS, CHUNK)
    q += start * ROW + head // GROUP * K_SIZE
    k += start * ROW + head // GROUP * K_SIZE
    v += start * ROW + head * V_SIZE
    state = first_state(nodes, signals, handed, own, HEADS * PARTS, False, STEP, K_WIDTH)
    for number in range(tl.cdiv(length, CHUNK)):
        chunk, first = first_chunk + number * HEADS, number * CHUNK
        # Triton does not fetch these two ahead, so they are asked for well before their use.
        fade, q_reads = whole_decay(factors, chunk, CHUNK), factor(factors, chunk, Q_READS, CHUNK)
        at, live = tile(k, first, length, ROW, CHUNK, K_SIZE, K_WIDTH, True)
        keys = tl.load(at, live, 0.0)
        offsets, inside = _by_value(first, length, part, ROW, V_SIZE, STEP, CHUNK)
        values = tl.load(v + offsets, inside, 0.0).to(tl.float32)
        entering = state.to(keys.dtype)
        errors = values - pairs(entering, keys) * factor(factors, chunk, K_READS, CHUNK)[None, :]
        update = pairs(errors.to(keys.dtype), tl.load(table(solvers, chunk, CHUNK, CHUNK)))
        if out is None:
            tl.store(table(states, chunk * PARTS + part, STEP, K_WIDTH), entering)
            tl.store(table(updates, chunk * PARTS + part, STEP, CHUNK), update)
        else:
            at, live = tile(q, first, length, ROW, CHUNK, K_SIZE, K_WIDTH, True)
            y = pairs(entering, tl.load(at, live, 0.0)) * q_reads[None, :]
            y = add_product(update, tl.trans(tl.load(table(scores, chunk, CHUNK, CHUNK))), y)
            offsets, inside = _by_value(first, length, part, HEADS * V_SIZE, V_SIZE, STEP, CHUNK)
            tl.store(out + (start * HEADS + head) * V_SIZE + offsets, y, inside)
        state = add_product(update * factor(factors, chunk, K_WRITES, CHUNK)[None, :], keys, state * fade)
    hand_on(nodes, signals, handed, own, state, HEADS * PARTS, False)


@triton.jit
def delta_scan_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    dout: tl.tensor,
    factors: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    dv: tl.tensor,
    dstates: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    signals: tl.tensor,
    handed: tl.tensor,
    V_SIZE: tl.constexpr,
    STEP: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Writes the gradients of v, and of the state that leaves each chunk."""
    PARTS: tl.constexpr = (V_SIZE + STEP - 1) // STEP
    own = own_tile(nodes, signals, HEADS * PARTS, True)
    head, part, start, length, first_chunk = _own_part(own, cu_seqlens, HEADS, PARTS, CHUNK)
    q += start * ROW + head // GROUP * K_SIZE
    k += start * ROW + head // GROUP * K_SIZE
    dv += start * ROW + head * V_SIZE
    dout += (start * HEADS + head) * V_SIZE
    dstate = first_state(nodes, signals, handed, own, HEADS * PARTS, True, STEP, K_WIDTH)
    chunks = tl.cdiv(length, CHUNK)
    for done in range(chunks):
        number = chunks - 1 - done
        chunk, first = first_chunk + number * HEADS, number * CHUNK
        fade, k_writes = whole_decay(factors, chunk, CHUNK), factor(factors, chunk, K_WRITES, CHUNK)
        at, live = tile(k, first, length, ROW, CHUNK, K_SIZE, K_WIDTH, True)
        keys = tl.load(at, live, 0.0)
        offsets, inside = _by_value(first, length, part, HEADS * V_SIZE, V_SIZE, STEP, CHUNK)
        dy = tl.load(dout + offsets, inside, 0.0)
        leaving = dstate.to(keys.dtype)
        tl.store(table(dstates, chunk * PARTS + part, STEP, K_WIDTH), leaving)
        dupdate = pairs(leaving, keys) * k_writes[None, :]
        dupdate = add_product(dy, tl.load(table(scores, chunk, CHUNK, CHUNK)), dupdate)
        solver = tl.load(table(solvers, chunk, CHUNK, CHUNK))
        derrors = tl.dot(dupdate.to(keys.dtype), solver, input_precision="ieee")
        offsets, inside = _by_value(first, length, part, ROW, V_SIZE, STEP, CHUNK)
        tl.store(dv + offsets, derrors, inside)
        dstate = add_product(-derrors * factor(factors, chunk, K_READS, CHUNK)[None, :], keys, dstate * fade)
        at, live = tile(q, first, length, ROW, CHUNK, K_SIZE, K_WIDTH, True)
        asked = dy.to(tl.float32) * factor(factors, chunk, Q_READS, CHUNK)[None, :]
        dstate = add_product(asked, tl.load(at, live, 0.0), dstate)
    hand_on(nodes, signals, handed, own, dstate, HEADS * PARTS, True)
