"""These kernels compute the gradients of q, k and the gates, one program a chunk, once both scans have run.

On Hopper, Triton 3.4 to 3.7.0 can miscompile a product whose operand is another product, transposed. So the
queries' kernel stores the two (tokens, tokens) gradients, and the keys' kernel loads them transposed.
"""

import triton
import triton.language as tl

from ..attention_tiles import add_product, find_block, pairs, tile
from ..launch import program_index
from .chunks import FACTORS, K_NORM, LOG_DECAY, Q_NORM, decay_gate, decays_between, factor, table, whole_decay


@triton.jit
def _values(
    base: tl.tensor,
    tokens: tl.tensor,
    part: tl.tensor,
    ROW: tl.constexpr,
    V_SIZE: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    token, value = tl.arange(0, CHUNK)[:, None], part * STEP + tl.arange(0, STEP)[None, :]
    live = token < tokens
    if V_SIZE % STEP:
        live &= value < V_SIZE
    return tl.load(base + (token * ROW + value), live, 0.0)


@triton.jit
def _through_the_norm(dunit: tl.tensor, x: tl.tensor, norm: tl.tensor) -> tl.tensor:
    """Returns the gradient of x, from that of `x * norm`."""
    along = tl.sum(dunit * x.to(tl.float32), 1) * norm * norm
    return (dunit - x.to(tl.float32) * along[:, None]) * norm[:, None]


@triton.jit(do_not_specialize=["segments"])
def delta_queries_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    b: tl.tensor,
    dout: tl.tensor,
    dv: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    dq: tl.tensor,
    db: tl.tensor,
    dpairs: tl.tensor,
    dlog_decay: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    GRAD_ROW: tl.constexpr,
    V_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk = program_index(0)
    head = chunk % HEADS
    _segment, start, length, first = find_block(cu_seqlens, segments, chunk // HEADS, CHUNK)
    if first >= length:
        return
    start, tokens, token = start + first, length - first, tl.arange(0, CHUNK)
    dout += (start * HEADS + head) * V_SIZE
    dv += start * ROW + head * V_SIZE
    dscores, dlower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    dunit = tl.zeros((CHUNK, K_WIDTH), tl.float32)
    for part in range(PARTS):
        dy = _values(dout, tokens, part, HEADS * V_SIZE, V_SIZE, STEP, CHUNK)
        update = tl.load(table(updates, chunk * PARTS + part, STEP, CHUNK))
        dscores = add_product(dy, update, dscores)
        dlower = add_product(_values(dv, tokens, part, ROW, V_SIZE, STEP, CHUNK), update, dlower)
        dunit = add_product(dy, tl.load(table(states, chunk * PARTS + part, STEP, K_WIDTH)), dunit)

    # An update is beta times its error, and dv is beta times the update's whole gradient. So b's gradient is
    # their dot product times (1 - beta) / beta, which is exp(-b).
    gates, is_real = (start + token) * HEADS + head, token < tokens
    odds = tl.exp(tl.minimum(-tl.load(b + gates, is_real, 0.0).to(tl.float32), 80.0))
    own = tl.sum(tl.where(token[:, None] == token[None, :], dlower, 0.0), 1)
    tl.store(db + gates, own * odds, is_real)

    log_decay, is_earlier = factor(factors, chunk, LOG_DECAY, CHUNK), token[:, None] > token[None, :]
    q_norm, k_norm = factor(factors, chunk, Q_NORM, CHUNK), factor(factors, chunk, K_NORM, CHUNK)
    decays = decays_between(log_decay, CHUNK)
    dscores *= decays * K_SIZE**-0.5
    dlower = tl.where(is_earlier, -dlower * decays, 0.0)
    tl.store(table(dpairs, 2 * chunk, CHUNK, CHUNK), dscores * q_norm[:, None])
    tl.store(table(dpairs, 2 * chunk + 1, CHUNK, CHUNK), dlower)

    at, live = tile(k + start * ROW + head // GROUP * K_SIZE, 0, tokens, ROW, CHUNK, K_SIZE, K_WIDTH, True)
    keys = tl.load(at, live, 0.0)
    ddecays = dlower * pairs(keys, keys) * k_norm[:, None]
    at, live = tile(q + start * ROW + head // GROUP * K_SIZE, 0, tokens, ROW, CHUNK, K_SIZE, K_WIDTH, True)
    queries = tl.load(at, live, 0.0)
    # The diagonal would be added and taken away again, and drown the rest where decays are near 0.
    ddecays += tl.where(is_earlier, dscores * pairs(queries, keys) * q_norm[:, None], 0.0)
    ddecays *= k_norm[None, :]
    dsums = tl.sum(ddecays, 1) - tl.sum(ddecays, 0)
    dunit *= (tl.exp(log_decay) * K_SIZE**-0.5)[:, None]
    dsums += tl.sum(dunit * queries.to(tl.float32), 1) * q_norm
    tl.store(dlog_decay + chunk * CHUNK + token, dsums)

    dunit = add_product(dscores * k_norm[None, :], keys, dunit)
    at, live = tile(dq + start * GRAD_ROW + head * K_SIZE, 0, tokens, GRAD_ROW, CHUNK, K_SIZE, K_WIDTH, True)
    tl.store(at, _through_the_norm(dunit, queries, q_norm), live)


@triton.jit(do_not_specialize=["segments"])
def delta_keys_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    dv: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    updates: tl.tensor,
    dpairs: tl.tensor,
    dlog_decay: tl.tensor,
    dk: tl.tensor,
    da: tl.tensor,
    partial: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    GRAD_ROW: tl.constexpr,
    V_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_SIZE: tl.constexpr,
    K_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`partial` takes each chunk's share of the gradients of `a_log` and of `dt_bias`."""
    chunk = program_index(0)
    head = chunk % HEADS
    partial += chunk // HEADS * 2 * HEADS + head
    _segment, start, length, first = find_block(cu_seqlens, segments, chunk // HEADS, CHUNK)
    if first >= length:
        tl.store(partial, 0.0)
        tl.store(partial + HEADS, 0.0)
        return
    start, tokens, token = start + first, length - first, tl.arange(0, CHUNK)
    dv += start * ROW + head * V_SIZE
    log_decay, k_norm = factor(factors, chunk, LOG_DECAY, CHUNK), factor(factors, chunk, K_NORM, CHUNK)
    at, live = tile(k + start * ROW + head // GROUP * K_SIZE, 0, tokens, ROW, CHUNK, K_SIZE, K_WIDTH, True)
    keys = tl.load(at, live, 0.0)
    # What the keys read, and then what they write. A sum for each would not fit the registers.
    dunit, dfade = tl.zeros((CHUNK, K_WIDTH), tl.float32), tl.zeros((STEP,), tl.float32)
    for part in range(PARTS):
        state = tl.load(table(states, chunk * PARTS + part, STEP, K_WIDTH))
        dstate = tl.load(table(dstates, chunk * PARTS + part, STEP, K_WIDTH))
        dfade += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
        dunit = add_product(_values(dv, tokens, part, ROW, V_SIZE, STEP, CHUNK), state, dunit)
    dunit *= -tl.exp(log_decay)[:, None]
    reads = tl.sum(dunit * keys.to(tl.float32) * k_norm[:, None], 1)
    to_end = tl.exp(tl.load(factors + (chunk * FACTORS + LOG_DECAY) * CHUNK + CHUNK - 1) - log_decay)
    for part in range(PARTS):
        update = tl.load(table(updates, chunk * PARTS + part, STEP, CHUNK)).to(tl.float32)
        dstate = tl.load(table(dstates, chunk * PARTS + part, STEP, K_WIDTH))
        dunit = add_product(tl.trans((update * to_end[None, :]).to(dstate.dtype)), dstate, dunit)
    writes = tl.sum(dunit * keys.to(tl.float32) * k_norm[:, None], 1) - reads

    at, live = tile(q + start * ROW + head // GROUP * K_SIZE, 0, tokens, ROW, CHUNK, K_SIZE, K_WIDTH, True)
    dscores = tl.load(table(dpairs, 2 * chunk, CHUNK, CHUNK))
    dunit = add_product(tl.trans(dscores), tl.load(at, live, 0.0), dunit)
    dpairs += (2 * chunk + 1) * CHUNK * CHUNK
    both = tl.load(dpairs + (token[:, None] * CHUNK + token[None, :])).to(tl.float32)
    both += tl.load(dpairs + (token[:, None] + token[None, :] * CHUNK)).to(tl.float32)
    dunit = add_product(both * k_norm[None, :], keys, dunit)
    at, live = tile(dk + start * GRAD_ROW + head * K_SIZE, 0, tokens, GRAD_ROW, CHUNK, K_SIZE, K_WIDTH, True)
    tl.store(at, _through_the_norm(dunit, keys, k_norm), live)

    # A token's decay weighs what it and later tokens read, what earlier ones write, and the state itself.
    reads += tl.load(dlog_decay + chunk * CHUNK + token)
    dsteps = tl.sum(tl.where(token[:, None] >= token[None, :], reads[:, None], writes[:, None]), 0)
    dsteps += tl.sum(dfade) * whole_decay(factors, chunk, CHUNK)
    gates, is_real = (start + token) * HEADS + head, token < tokens
    steps, slope = decay_gate(a + gates, is_real, a_log + head, dt_bias + head)
    tl.store(da + gates, dsteps * slope, is_real)
    tl.store(partial, tl.sum(dsteps * steps))
    tl.store(partial + HEADS, tl.sum(dsteps * slope))
