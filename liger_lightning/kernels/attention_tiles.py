"""The attention kernels share these functions, which find a program's tokens, address them and score them."""

import triton
import triton.language as tl

from .cross_entropy import tanh

# The arguments that change from batch to batch, or from layer to layer.
VARYING = ["segments", "tokens", "window"]
PARENT, LEVELS, OFFSET, FIRST_VISIT, END_VISIT, END_NODE, BY_LEVEL = map(tl.constexpr, range(7))


@triton.jit
def find_block(cu_seqlens: tl.tensor, segments: tl.tensor, slot: tl.tensor, OWN: tl.constexpr) -> tl.tuple:
    """Returns the index, start and length of `slot`'s segment, and the slot's first token in it.

    Segment i takes the slots from cu_seqlens[i] // OWN + i on, so that at most one of its slots is empty.
    """
    segment = segments * 0 - 1
    for low in range(0, segments, 128):
        index = low + tl.arange(0, 128)
        first_slots = tl.load(cu_seqlens + index, index < segments, 0) // OWN + index
        segment += tl.sum(((first_slots <= slot) & (index < segments)).to(tl.int32))
    start = tl.load(cu_seqlens + segment)
    first = (slot.to(tl.int32) - start // OWN - segment) * OWN
    return segment, start.to(tl.int64), tl.load(cu_seqlens + segment + 1) - start, first


@triton.jit
def node_field(nodes: tl.tensor, node: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Returns one of the values that `TreeTables.nodes` has for each node of a prefix tree."""
    return tl.load(nodes + 7 * node + FIELD)


@triton.jit
def span(cu_seqlens: tl.tensor, segment: tl.tensor) -> tl.tuple:
    """Returns a segment's start and length."""
    start = tl.load(cu_seqlens + segment)
    return start.to(tl.int64), tl.load(cu_seqlens + segment + 1) - start


@triton.jit
def seen_segment(
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    segment: tl.tensor,
    node: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Describes `node`, which is `segment` or an ancestor, to the queries `rows`, which begin at `first`.

    Returns its start and length, how many tokens before `segment` it starts, where its keys begin to need a
    mask, the last key that each query sees, and its parent. `start` and `length` are `segment`'s.
    """
    if nodes is None:
        ahead, edge, last = first * 0, first, rows
    else:
        start, length = span(cu_seqlens, node)
        ahead = node_field(nodes, segment, OFFSET) - node_field(nodes, node, OFFSET)
        edge, last = tl.minimum(first + ahead, length) // STEP * STEP, tl.minimum(rows + ahead, length - 1)
        node = node_field(nodes, node, PARENT)
    return start, length, ahead, edge, last, node


@triton.jit
def tile(
    base: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    ROW: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Returns the pointers and the mask of ROWS tokens of one head.

    Only a RAGGED tile may pass the segment's end.
    """
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    live = tl.full((ROWS, WIDTH), True, tl.int1)
    if RAGGED:
        live &= rows < length - first
    if SIZE < WIDTH:
        live &= dims < SIZE
    return base + tl.cast(first, tl.int64) * ROW + (rows * ROW + dims), live


@triton.jit
def columns_of(
    columns: tl.tensor, start: tl.tensor, first: tl.tensor, length: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Returns the tokens' columns. They are floats, because converting each distance would be slow."""
    if columns is None:
        places = tl.cast(first, tl.float32) + tl.arange(0, ROWS).to(tl.float32)
    else:
        at = first + tl.arange(0, ROWS)
        places = tl.load(columns + start + at, at < length, 0).to(tl.float32)
    return places


@triton.jit
def capped(dots: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """Returns the capped scores, divided by the softmax scale as the scores are, and the cap's derivative."""
    share = tanh(dots * (1 / cap))
    return cap * share, 1 - share * share


@triton.jit
def biased(
    dots: tl.tensor, distance: tl.tensor, slopes: tl.tensor, slope: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """Returns scores over the softmax scale, which the exponent's multiply-add applies later for free."""
    if slopes is not None:
        dots -= slope * distance
    if window is not None:
        dots = tl.where(distance < window, dots, -float("inf"))
    return dots


@triton.jit
def pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns the dot product of each row of `a` with each row of `b`."""
    return tl.dot(a, tl.trans(b), input_precision="ieee")


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
