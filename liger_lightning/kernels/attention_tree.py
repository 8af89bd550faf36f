"""These tables tell the attention kernels how segments form a prefix tree. They need no Triton.

A node's keys get a gradient from every descendant, which one program would take too long to sum. So the
descendants are cut into runs, called visits. Each leaves a partial sum in rows of its own.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class TreeTables(NamedTuple):
    """The tensors are int32, and their shapes follow from the number of nodes.

    Attributes:
        nodes: For each node, its parent or -1, the nodes on its path from the root, the tokens before it on
            that path, the range of its visits, and the end of its descendants. The last column lists the
            nodes level by level.
        visits: For each visit, the node of the keys, and the first node and number of nodes of the queries.
            There are two for each node, and those that are left over are empty. Those with the most queries
            come first, so that short programs fill the tail. The last column lists the visits node by node,
            and a node's range is one of that list.
        cu_visits: Where each visit's partial sums start.
        visited: No more than this many rows hold them.
    """

    nodes: Tensor
    visits: Tensor
    cu_visits: Tensor
    visited: int

    @classmethod
    def of(cls, parents: Sequence[int], lengths: Sequence[int]) -> "TreeTables":
        """Returns the tables on the host. The nodes come depth first, so a node's descendants follow it."""
        count, bounds = len(parents), [0, *accumulate(lengths)]
        ends = list(range(1, count + 1))
        for node in reversed(range(count)):
            if parents[node] >= 0:
                ends[parents[node]] = max(ends[parents[node]], ends[node])
        inner = [lengths[node] for node in range(count) if ends[node] > node + 1]
        # The further visits are no more than the nodes, and have no more rows than there are tokens.
        most = 1 + min(bounds[-1] // max(sum(inner), 1), count // max(len(inner), 1))
        nodes: list[tuple[int, ...]] = []
        visits: list[tuple[int, ...]] = []
        for node, (parent, end) in enumerate(zip(parents, ends, strict=True)):
            first, work = len(visits), bounds[end] - bounds[node]
            marks = (bounds[node] + work * part // most for part in range(1, min(most, end - node)))
            if most >= end - node:
                cuts = list(range(node, end + 1))
            else:
                cuts = sorted({node, end, *(bisect_left(bounds, mark, node, end) for mark in marks)})
            visits += [(node, low, high - low) for low, high in pairwise(cuts)]
            path = (1, 0) if parent < 0 else (nodes[parent][1] + 1, nodes[parent][2] + lengths[parent])
            nodes.append((parent, *path, first, len(visits), end))
        queries = [bounds[low + number] - bounds[low] for _, low, number in visits]
        by_level = sorted(range(count), key=lambda node: nodes[node][1])
        nodes = [(*fields, node) for fields, node in zip(nodes, by_level, strict=True)]
        order = sorted(range(len(visits)), key=queries.__getitem__, reverse=True)
        by_node = sorted(range(len(visits)), key=order.__getitem__)
        visits = [(*visits[visit], listed) for visit, listed in zip(order, by_node, strict=True)]
        spare = 2 * count - len(visits)
        rows = [0, *accumulate([*(lengths[visit[0]] for visit in visits), *[0] * spare])]
        tables = nodes, [*visits, *[(0, 0, 0, 0)] * spare], rows
        made = [torch.tensor(x, dtype=torch.int32, device="cpu") for x in tables]
        return cls(made[0], made[1], made[2], rows[-1])
