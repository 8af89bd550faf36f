"""These kernels run a short causal convolution of each channel, and its activation, within segments.

    z[t] = bias + sum(weight[i] * x[t - (TAPS - 1) + i])        y = f(z)

The backward pass makes dz = dy * f'(z), and then runs the same convolution over it against the flow of time.
In a prefix tree, a node's first tokens reach back into its ancestors, and so dx sums over its descendants.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import value_and_slope
from .attention_tiles import END_NODE, OFFSET, PARENT, find_block, node_field, span
from .launch import as_rows, ceil_div, dense_like, launch, program_index

# Tokens, channels and warps of a program.
TILE = (32, 64, 2)


@triton.jit
def _within(
    at: tl.tensor, token: tl.tensor, length: tl.tensor, live: tl.tensor, BY: tl.constexpr, ROW: tl.constexpr
) -> tl.tensor:
    """Returns the rows that lie BY tokens later, with zeros outside the segment."""
    inside = live & (token + BY >= 0) & (token + BY < length)
    return tl.load(at + BY * ROW, inside, 0.0).to(tl.float32)


@triton.jit
def _shifted(
    at: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    block: tl.tuple,
    BY: tl.constexpr,
    ROW: tl.constexpr,
) -> tl.tensor:
    """Returns the rows that lie BY tokens later, summed over the paths that go through the segment."""
    node, start, length, first = block
    rows = _within(at, token, length, live, BY, ROW)
    if nodes is not None:
        if BY < 0:
            parent, ahead = node_field(nodes, node, PARENT), 0
            while (parent >= 0) & (ahead + first + BY < 0):
                its_start, its_length = span(cu_seqlens, parent)
                ahead += its_length
                there = at + (its_start - start + ahead) * ROW
                rows += _within(there, token + ahead, its_length, live, BY, ROW)
                parent = node_field(nodes, parent, PARENT)
        elif BY > 0:
            is_near_the_end = first + token.shape[0] + BY > length
            for later in range(node + 1, tl.where(is_near_the_end, node_field(nodes, node, END_NODE), 0)):
                behind = node_field(nodes, later, OFFSET) - node_field(nodes, node, OFFSET)
                if behind < length + BY:
                    its_start, its_length = span(cu_seqlens, later)
                    there = at + (its_start - start - behind) * ROW
                    rows += _within(there, token - behind, its_length, live, BY, ROW)
    return rows


@triton.jit(do_not_specialize=["segments"])
def convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dy: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    cu_seqlens: tl.tensor,
    nodes: tl.tensor,
    segments: tl.tensor,
    KIND: tl.constexpr,
    DIRECTION: tl.constexpr,
    X_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills `out` with y, or given `dy` with dz. `partial` then takes the gradients of the weights."""
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    slot, channel = program_index(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    block = find_block(cu_seqlens, segments, slot, ROWS)
    _segment, start, length, first = block
    token = first + tl.arange(0, ROWS)[:, None]
    live = (token < length) & (channel < WIDTH)[None, :]
    x += (start + token) * X_ROW + channel[None, :]
    z = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(weight + channel * TAPS + tap, channel < WIDTH, 0.0).to(tl.float32)
        rows = _shifted(x, token, live, cu_seqlens, nodes, block, DIRECTION * (tap + 1 - TAPS), X_ROW)
        z += weights[None, :] * rows
    if bias is not None:
        z += tl.load(bias + channel, channel < WIDTH, 0.0).to(tl.float32)[None, :]
    y, slope = z, 1.0
    if KIND is not None:
        y, slope = value_and_slope(z, KIND)
    offsets = (start + token) * WIDTH + channel[None, :]
    if dy is not None:
        y = tl.load(dy + offsets, live, 0.0).to(tl.float32) * slope
    tl.store(out + offsets, y, live)
    if partial is not None:
        partial += slot * (TAPS + 1) * WIDTH + channel
        for tap in tl.static_range(TAPS):
            dweights = tl.sum(
                y * _shifted(x, token, live, cu_seqlens, nodes, block, tap + 1 - TAPS, X_ROW), 0
            )
            tl.store(partial + tap * WIDTH, dweights, channel < WIDTH)
        tl.store(partial + TAPS * WIDTH, tl.sum(y, 0) if bias is not None else 0.0, channel < WIDTH)


def _slots(x: Tensor, cu_seqlens: Tensor) -> int:
    return x.shape[0] // TILE[0] + cu_seqlens.shape[0] - 1


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    nodes: Tensor | None,
    kind: str | None,
    direction: int = 1,
    dy: Tensor | None = None,
    partial: Tensor | None = None,
) -> Tensor:
    x, out, (rows, block, warps) = as_rows(x), dense_like(x), TILE
    launch(
        convolution_kernel,
        (_slots(x, cu_seqlens) * ceil_div(x.shape[1], block),),
        *(x, weight.contiguous(), None if bias is None else bias.contiguous(), dy, out, partial),
        *(cu_seqlens, nodes, cu_seqlens.shape[0] - 1, kind, direction),
        *(x.stride(0), x.shape[1], weight.shape[-1], rows, block),
        num_warps=warps,
    )
    return out


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor, kind: str | None, nodes: Tensor | None
) -> Tensor:
    """Returns the activated convolution. x is (tokens, channels), and `weight` is (channels, 1, taps)."""
    return _convolve(x, weight, bias, cu_seqlens, nodes, kind)


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    kind: str | None,
    trained: bool,
    nodes: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of x and, if `trained`, of the weight and the bias."""
    shape = (_slots(x, cu_seqlens), weight.shape[-1] + 1, x.shape[1])
    partial = x.new_empty(shape, dtype=torch.float32) if trained else None
    dz = _convolve(x, weight, bias, cu_seqlens, nodes, kind, 1, dy.contiguous(), partial)
    dx = _convolve(dz, weight, None, cu_seqlens, nodes, None, -1)
    if partial is None:
        return dx, None, None
    sums = partial.sum(0)
    dweight = weight.new_empty(weight.shape).copy_(sums[:-1].t()[:, None])
    return dx, dweight, None if bias is None else sums[-1].to(bias.dtype)
