"""These functions hand a scan's state from a node of a prefix tree to its children, within one launch.

Each node has EACH programs, which own one tile of the state apiece. A program waits for the tile that its
parent leaves. Against the flow of time, it sums its children's gradients in their order, so each run gives
the same bits. Programs take their nodes level by level in the order in which they start. So none waits for a
program that has not started, however few the card runs at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention_tiles import BY_LEVEL, END_NODE, PARENT, node_field
from .launch import program_index


def handover(nodes: Tensor | None, programs: int, values: int) -> tuple[Tensor | None, ...]:
    """Returns one launch's `nodes`, `signals` and `handed`, for tiles of so many values.

    The first signal counts the programs that have started, and each other one says that a tile is written.
    """
    if nodes is None:
        return None, None, None
    return nodes, nodes.new_zeros(1 + programs), nodes.new_empty((programs, values), dtype=torch.float32)


@triton.jit
def own_tile(nodes: tl.tensor, signals: tl.tensor, EACH: tl.constexpr, REVERSED: tl.constexpr) -> tl.tensor:
    """Returns the program's tile, which is its segment times EACH, plus its place in the segment."""
    if nodes is None:
        tile = program_index(0)
    else:
        turn = tl.atomic_add(signals, 1)
        if REVERSED:
            turn = tl.num_programs(0) - 1 - turn
        tile = node_field(nodes, turn // EACH, BY_LEVEL).to(tl.int64) * EACH + turn % EACH
    return tile


@triton.jit
def _values(handed: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return handed + tile * (ROWS * COLUMNS) + offsets


@triton.jit
def _awaited(
    signals: tl.tensor, handed: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    while tl.atomic_cas(signals + 1 + tile, 1, 1) != 1:
        pass
    tl.debug_barrier()  # One thread has read the signal for all.
    return tl.load(_values(handed, tile, ROWS, COLUMNS), cache_modifier=".cg")


@triton.jit
def first_state(
    nodes: tl.tensor,
    signals: tl.tensor,
    handed: tl.tensor,
    tile: tl.tensor,
    EACH: tl.constexpr,
    REVERSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns what the tile starts from: the parent's last state, the children's gradients, or zeros."""
    state = tl.zeros((ROWS, COLUMNS), tl.float32)
    if nodes is not None:
        node = (tile // EACH).to(tl.int32)
        if REVERSED:
            child, end = node + 1, node_field(nodes, node, END_NODE)
            while child < end:
                state += _awaited(signals, handed, tile + (child - node) * EACH, ROWS, COLUMNS)
                child = node_field(nodes, child, END_NODE)
        else:
            parent = node_field(nodes, node, PARENT)
            if parent >= 0:
                state = _awaited(signals, handed, tile + (parent - node) * EACH, ROWS, COLUMNS)
    return state


@triton.jit
def hand_on(
    nodes: tl.tensor,
    signals: tl.tensor,
    handed: tl.tensor,
    tile: tl.tensor,
    state: tl.tensor,
    EACH: tl.constexpr,
    REVERSED: tl.constexpr,
) -> None:
    """Leaves the tile's last state for the node's children, or its gradient for the parent."""
    if nodes is not None:
        node = tile // EACH
        if REVERSED:
            is_awaited = node_field(nodes, node, PARENT) >= 0
        else:
            is_awaited = node_field(nodes, node, END_NODE) > node + 1
        if is_awaited:
            tl.store(_values(handed, tile, state.shape[0], state.shape[1]), state)
            tl.debug_barrier()  # One thread gives the signal for all.
            tl.atomic_xchg(signals + 1 + tile, 1)
