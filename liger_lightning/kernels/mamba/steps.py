"""This kernel works out each chunk's steps and decays. The module also says how tiles are addressed."""

import triton
import triton.language as tl

from ..activation import softplus
from ..attention_tiles import find_block
from ..launch import program_index

# The rows of a chunk's table of factors. Each has a value for each token.
STEP = tl.constexpr(0)
# The log decay, summed from the chunk's start, is in two parts, and the coarse one is exact. With one, the
# difference of two sums would lose small decays that follow a large one.
COARSE = tl.constexpr(1)
FINE = tl.constexpr(2)
FROM_START = tl.constexpr(3)  # The decay from the chunk's start.
TO_END = tl.constexpr(4)
WRITES = tl.constexpr(5)  # What weighs a token's writing to the state that leaves the chunk.
SLOPE = tl.constexpr(6)  # The derivative of the step by dt.
FACTORS = tl.constexpr(7)
# Below this log, a decay is zero in fp32. 64 such logs, in multiples of 2**-10, have an exact sum.
LEAST = tl.constexpr(-128.0)


@triton.jit
def factor(factors: tl.tensor, chunk: tl.tensor, WHICH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (chunk * FACTORS + WHICH) * TILE + tl.arange(0, TILE))


@triton.jit
def whole_decay(factors: tl.tensor, chunk: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (chunk * FACTORS + FROM_START) * TILE + TILE - 1)


@triton.jit
def decays_between(
    factors: tl.tensor, chunk: tl.tensor, TRANSPOSED: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Returns the decay from each token to itself and to each later one, and zeros for the rest.

    The later token has the row, or the column if TRANSPOSED.
    """
    coarse, fine = factor(factors, chunk, COARSE, TILE), factor(factors, chunk, FINE, TILE)
    gap = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    token = tl.arange(0, TILE)
    if TRANSPOSED:
        gap = tl.where(token[:, None] <= token[None, :], -gap, -float("inf"))
    else:
        gap = tl.where(token[:, None] >= token[None, :], gap, -float("inf"))
    return tl.exp(gap)


@triton.jit
def part_of(
    tokens: tl.tensor, part: tl.tensor, ROW: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets and the mask of a chunk's part of a head or a group, as (tokens, columns)."""
    token, column = tl.arange(0, TILE)[:, None], part * TILE + tl.arange(0, TILE)[None, :]
    live = token < tokens
    if SIZE % TILE:
        live &= column < SIZE
    return token * ROW + column, live


@triton.jit
def load_part(
    base: tl.tensor,
    tokens: tl.tensor,
    part: tl.tensor,
    ROW: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    offsets, live = part_of(tokens, part, ROW, SIZE, TILE)
    return tl.load(base + offsets, live, 0.0)


@triton.jit
def state_tile(
    states: tl.tensor,
    chunk: tl.tensor,
    part: tl.tensor,
    state_part: tl.tensor,
    SIZE: tl.constexpr,
    STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to a tile of a chunk's state, as (values, state). Tiles are dense and whole."""
    index = (chunk * ((SIZE + TILE - 1) // TILE) + part) * ((STATE + TILE - 1) // TILE) + state_part
    return states + index * (TILE * TILE) + (tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :])


@triton.jit
def step_and_slope(
    dt: tl.tensor, live: tl.tensor, dt_bias: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each token's step, and its derivative by `dt`. Both are zero past the segment's end."""
    step, slope = softplus(tl.load(dt, live, 0.0).to(tl.float32) + tl.load(dt_bias).to(tl.float32))
    slope = tl.where((step < LOW) | (step > HIGH), 0.0, slope)
    step = tl.where(step < LOW, LOW, step)
    step = tl.where(step > HIGH, HIGH, step)
    return tl.where(live, step, 0.0), tl.where(live, slope, 0.0)


@triton.jit(do_not_specialize=["segments"])
def mamba_steps_kernel(
    dt: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    factors: tl.tensor,
    cu_seqlens: tl.tensor,
    segments: tl.tensor,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tl.static_assert(TILE <= 64)
    chunk = program_index(0)
    head = chunk % HEADS
    _segment, start, length, first = find_block(cu_seqlens, segments, chunk // HEADS, TILE)
    if first >= length:
        return
    token = tl.arange(0, TILE)
    dt += (start + first + token) * HEADS + head
    step, slope = step_and_slope(dt, token < length - first, dt_bias + head, LOW, HIGH)
    logs = -tl.exp(tl.load(a_log + head).to(tl.float32)) * step
    logs = tl.where(logs < LEAST, LEAST, logs)
    rounded = (logs * 1024).to(tl.int32).to(tl.float32) * (1 / 1024)
    coarse, fine = tl.cumsum(rounded, 0), tl.cumsum(logs - rounded, 0)
    # Read from the same sums, so that the last token's decay to the chunk's end is exactly 1.
    is_last = token == TILE - 1
    gap = (tl.sum(tl.where(is_last, coarse, 0.0)) - coarse) + (tl.sum(tl.where(is_last, fine, 0.0)) - fine)
    factors += chunk * FACTORS * TILE + token
    tl.store(factors + STEP * TILE, step)
    tl.store(factors + SLOPE * TILE, slope)
    tl.store(factors + COARSE * TILE, coarse)
    tl.store(factors + FINE * TILE, fine)
    tl.store(factors + FROM_START * TILE, tl.exp(coarse + fine))
    tl.store(factors + TO_END * TILE, tl.exp(gap))
    tl.store(factors + WRITES * TILE, tl.exp(gap) * step)
