"""These kernels run causal flash attention on segments, with ALiBi, windows, a soft cap and sinks.

A program owns OWN tokens of one head and walks the other side STEP tokens at a time. Backward has one kernel
for queries and one for keys and values, so it needs no atomics and gives the same bits on every run.
The segments may be the nodes of a prefix tree, whose tokens also see those of their ancestors.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat.triton import Kernel
from .attention_backward import (
    _attention_keys_backward_kernel,
    _attention_queries_backward_kernel,
    _attention_sum_visits_kernel,
)
from .attention_tiles import (
    LEVELS,
    VARYING,
    add_product,
    biased,
    capped,
    columns_of,
    find_block,
    node_field,
    pairs,
    seen_segment,
    tile,
)
from .attention_tree import TreeTables
from .launch import dense_like, is_hopper, launch, power_of_two, program_index

# (OWN, STEP, warps, stages) for forward, the queries' backward and the keys' backward. STEP divides OWN, and
# the keys' STEP divides the queries' OWN.
# On Hopper in half precision, by head size:
HOPPER_BLOCKS = {
    64: ((64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 3)),
    128: ((64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)),
    256: ((128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 8, 2)),
    512: ((32, 32, 8, 2), (32, 32, 8, 2), (32, 16, 8, 2)),
}
# Elsewhere, by the bytes of a head. These fit the 99 KiB of shared memory that small cards have.
SMALL_BLOCKS = {
    128: ((64, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2)),
    256: ((128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 8, 2)),
    512: ((32, 32, 4, 2), (32, 16, 4, 2), (32, 16, 8, 2)),
    1024: ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
}
# Elsewhere, for heads wider than 256 in half precision. With fewer warps, registers would spill.
WIDEST_BLOCKS = ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1))
_SUMMED_ROWS = 16


@triton.jit(do_not_specialize=VARYING)
def _attention_forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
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
    # Late queries see the most keys, so they go first and the short programs fill the tail.
    program = tl.num_programs(0) - 1 - program_index(0)
    head = program % HEADS
    segment, start, length, first = find_block(cu_seqlens, segments, program // HEADS, OWN)
    if first >= length:
        return
    at, live = tile(q + start * Q_ROW + head * SIZE, first, length, Q_ROW, OWN, SIZE, WIDTH, True)
    queries = tl.load(at, live, 0.0)
    rows, places = first + tl.arange(0, OWN), columns_of(columns, start, first, length, OWN)
    slope = 0.0 if slopes is None else tl.load(slopes + head) / scale

    peak = tl.full((OWN,), -1e30, tl.float32)  # Finite, because a window can hide a whole tile from a row.
    total, result = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head).to(tl.float32) * 1.4426950408889634)
        total += 1.0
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
                dots = pairs(queries, tl.load(keys_at, keys_live, 0.0))
                distance = shifted[:, None] - columns_of(columns, start, key, length, STEP)[None, :]
                if cap is not None:
                    dots, _rise = capped(dots, cap)
                dots = biased(dots, distance, slopes, slope, window)
                if DIAGONAL:
                    dots = tl.where((last - key)[:, None] >= tl.arange(0, STEP)[None, :], dots, -float("inf"))
                higher = tl.maximum(peak, tl.max(dots, 1) * scale2)
                weights, fade = tl.exp2(dots * scale2 - higher[:, None]), tl.exp2(peak - higher)
                peak, total = higher, total * fade + tl.sum(weights, 1)
                values_at, _ = tile(head_v, key, keys_length, V_ROW, STEP, SIZE, WIDTH, DIAGONAL)
                result = add_product(weights, tl.load(values_at, keys_live, 0.0), result * fade[:, None])

    total = tl.where(rows < length, total, 1.0)
    tl.store(lse + head * tokens + start + rows, peak + tl.log2(total), rows < length)
    at, live = tile(out + (start * HEADS + head) * SIZE, first, length, HEADS * SIZE, OWN, SIZE, WIDTH, True)
    tl.store(at, (result / total[:, None]).to(out.dtype.element_ty), live)


def _is_split(heads: int, kv_heads: int, size: int) -> bool:
    """Returns whether the keys' backward gives each query head programs of its own.

    A lone wide key head would otherwise leave most of the card idle, for batches of a few thousand tokens.
    """
    return kv_heads == 1 < heads and size > 128


class Attention:
    """Launches the kernels for one set of inputs.

    q is (tokens, heads, size); k and v may have fewer heads.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        columns: Tensor | None,
        tree: TreeTables | None,
        scale: float,
        window: int | None,
        slopes: Tensor | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> None:
        self.cu_seqlens, self.tree = cu_seqlens, tree
        self.sinks = None if sinks is None else sinks.contiguous()
        self.tokens, self.heads, size = q.shape
        self.inputs = [x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k, v)]
        self.segments, width = cu_seqlens.shape[0] - 1, max(power_of_two(size), 16)
        if is_hopper(q.device) and q.itemsize == 2:
            self.blocks = HOPPER_BLOCKS[max(width, 64)]
        elif width > 256:
            self.blocks = WIDEST_BLOCKS
        else:
            self.blocks = SMALL_BLOCKS[max(width * q.itemsize, 128)]
        window = None if window is None else min(window, 2**30)
        self.shared: tuple[object, ...] = (
            *(cu_seqlens, None if tree is None else tree.nodes, columns),
            None if slopes is None else slopes.contiguous(),
            *(self.segments, self.tokens, window, float(scale), scale * math.log2(math.e)),
            None if softcap is None else softcap / scale,
            *[x.stride(0) for x in self.inputs],
            *(self.heads, self.heads // k.shape[1], size, width),
        )

    def _launch(
        self, kernel: Kernel, which: int, heads: int, *tensors: Tensor | None, **constants: int
    ) -> None:
        own, step, warps, stages = self.blocks[which]
        arguments = (*self.inputs, *tensors, *self.shared, own, step)
        if which == 2 and self.tree is not None:
            grid = ((self.tree.visited // own + len(self.tree.visits)) * heads,)
        else:
            grid = ((self.tokens // own + self.segments) * heads,)
        launch(kernel, grid, *arguments, **constants, num_warps=warps, num_stages=stages)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Returns the output, and each row's log2 of its softmax's denominator as (heads, tokens)."""
        q = self.inputs[0]
        out, lse = dense_like(q), q.new_empty((self.heads, self.tokens), dtype=torch.float32)
        self._launch(_attention_forward_kernel, 0, self.heads, out, lse, self.sinks)
        return out, lse

    def backward(self, grad_out: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        grad_out, slot = grad_out.contiguous(), self.blocks[1][0]
        grad_q, grad_k, grad_v = map(dense_like, self.inputs)
        statistics = lse.new_empty((self.heads, 2, self.tokens // slot + self.segments, slot))
        shifts = None if self.sinks is None else torch.empty_like(lse)
        tensors = (out, grad_out, grad_q, lse, statistics, shifts)
        self._launch(_attention_queries_backward_kernel, 1, self.heads, *tensors)
        self._keys_backward(grad_out, (grad_k, grad_v), statistics)
        if self.sinks is None or shifts is None:
            return [grad_q, grad_k, grad_v]
        weights = torch.exp2(self.sinks.float()[:, None] * math.log2(math.e) - lse)
        return [grad_q, grad_k, grad_v, -(weights * shifts).sum(1).to(self.sinks.dtype)]

    def _keys_backward(self, grad_out: Tensor, grads: tuple[Tensor, Tensor], statistics: Tensor) -> None:
        kernel, tree, (_, heads, size) = _attention_keys_backward_kernel, self.tree, grads[0].shape
        sizes = {"SLOT": statistics.shape[3], "MEMBERS": self.heads // heads}
        if tree is None and _is_split(self.heads, heads, size):
            apart = statistics.new_empty((2, self.tokens, heads, self.heads // heads, size))
            sizes["MEMBERS"] = 1
            self._launch(kernel, 2, self.heads, grad_out, *apart, statistics, None, None, **sizes)
            for grad, total in zip(grads, apart.sum(3), strict=True):
                grad.copy_(total)
            return
        if tree is None:
            self._launch(kernel, 2, heads, grad_out, *grads, statistics, None, None, **sizes)
            return
        parts = [statistics.new_empty((tree.visited, heads, size)) for _ in grads]
        self._launch(kernel, 2, heads, grad_out, *parts, statistics, tree.visits, tree.cu_visits, **sizes)
        grid = ((self.tokens // _SUMMED_ROWS + self.segments) * heads,)
        tables = self.cu_seqlens, tree.nodes, tree.visits, tree.cu_visits, self.segments
        shape = heads, size, power_of_two(size), _SUMMED_ROWS
        launch(_attention_sum_visits_kernel, grid, *parts, *grads, *tables, *shape)
