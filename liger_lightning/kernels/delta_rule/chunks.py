"""These kernels work out what a chunk can without the state.

The module also says how tables are addressed.
"""

import triton
import triton.language as tl

from ..activation import softplus
from ..attention_tiles import add_product, find_block, pairs, tile
from ..launch import program_index

# The rows of a chunk's table of factors. Each has a value for each token.
LOG_DECAY = tl.constexpr(0)  # Summed from the chunk's start.
Q_NORM = tl.constexpr(1)  # What makes q a unit vector.
K_NORM = tl.constexpr(2)
Q_READS = tl.constexpr(3)  # What weighs q's reading of the state that enters the chunk.
K_READS = tl.constexpr(4)
K_WRITES = tl.constexpr(5)  # What weighs k's writing to the state that leaves it.
FACTORS = tl.constexpr(6)


@triton.jit
def table(base: tl.tensor, index: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Returns pointers to one of a run of dense matrices."""
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return base + index * (ROWS * COLUMNS) + offsets


@triton.jit
def factor(factors: tl.tensor, chunk: tl.tensor, WHICH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (chunk * FACTORS + WHICH) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def whole_decay(factors: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.exp(tl.load(factors + (chunk * FACTORS + LOG_DECAY) * CHUNK + CHUNK - 1))


@triton.jit
def decays_between(log_decay: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Returns the decay from each token to itself and to each later one, which has the row.

    The rest is zero.
    """
    token = tl.arange(0, CHUNK)
    gap = log_decay[:, None] - log_decay[None, :]
    return tl.exp(tl.where(token[:, None] >= token[None, :], gap, -float("inf")))


@triton.jit
def decay_gate(
    a: tl.tensor, live: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's log decay, and its derivative by `a`. Both are zero past the segment's end."""
    x = tl.load(a, live, 0.0).to(tl.float32) + tl.load(dt_bias).to(tl.float32)
    rate = -tl.exp(tl.load(a_log).to(tl.float32))
    value, slope = softplus(x)
    return tl.where(live, rate * value, 0.0), tl.where(live, rate * slope, 0.0)


@triton.jit
def _inverse(lower: tl.tensor, DTYPE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Returns the inverse of I + lower.

    Each round joins the inverses of neighbouring diagonal blocks into one twice as wide.

    Every product is part of the result, so nothing grows and cancels, as a series in powers of `lower` would.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = (-lower).to(DTYPE)
    tl.static_assert(CHUNK <= 2**6)
    for level in range(1, 6):
        joining = tl.where(apart >> level == 1, negated, tl.zeros_like(negated))
        known = inverse.to(DTYPE)
        inverse = add_product(tl.dot(known, joining, input_precision="ieee"), known, inverse)
    return inverse


@triton.jit(do_not_specialize=["segments"])
def delta_chunks_kernel(
    q: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    factors: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    EPS: tl.constexpr,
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
    token = tl.arange(0, CHUNK)
    gates, is_real = (start + first + token) * HEADS + head, token < length - first
    steps, _slope = decay_gate(a + gates, is_real, a_log + head, dt_bias + head)
    beta = tl.where(is_real, tl.sigmoid(tl.load(b + gates, is_real, 0.0).to(tl.float32)), 0.0)
    log_decay = tl.cumsum(steps, 0)
    # Read from the same sums, so that the last token's decay to the chunk's end is exactly 1.
    whole = tl.sum(tl.where(token == CHUNK - 1, log_decay, 0.0))

    at, live = tile(
        q + start * ROW + head // GROUP * K_SIZE, first, length, ROW, CHUNK, K_SIZE, K_WIDTH, True
    )
    queries = tl.load(at, live, 0.0)
    at, live = tile(
        k + start * ROW + head // GROUP * K_SIZE, first, length, ROW, CHUNK, K_SIZE, K_WIDTH, True
    )
    keys = tl.load(at, live, 0.0)
    q_norm = tl.rsqrt(tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1) + EPS)
    k_norm = tl.rsqrt(tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1) + EPS)
    q_scale = q_norm * K_SIZE**-0.5
    factors += chunk * FACTORS * CHUNK + token
    tl.store(factors + LOG_DECAY * CHUNK, log_decay)
    tl.store(factors + Q_NORM * CHUNK, q_norm)
    tl.store(factors + K_NORM * CHUNK, k_norm)
    tl.store(factors + Q_READS * CHUNK, q_scale * tl.exp(log_decay))
    tl.store(factors + K_READS * CHUNK, k_norm * tl.exp(log_decay))
    tl.store(factors + K_WRITES * CHUNK, k_norm * tl.exp(whole - log_decay))

    weights = decays_between(log_decay, CHUNK) * k_norm[None, :]
    tl.store(table(scores, chunk, CHUNK, CHUNK), pairs(queries, keys) * weights * q_scale[:, None])
    lower = pairs(keys, keys) * weights * (k_norm * beta)[:, None]
    lower = tl.where(token[:, None] > token[None, :], lower, 0.0)
    # These values lie within 1, so fp16 holds them, with three more bits than bf16.
    inverse = _inverse(lower, tl.float32 if keys.dtype == tl.float32 else tl.float16, CHUNK)
    tl.store(table(solvers, chunk, CHUNK, CHUNK), inverse * beta[None, :])
