"""This module finds, on the host, the tree of openings that a batch's examples have in common."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
# A fork after fewer tokens costs attention more than it saves.
SHORTEST = 8
# A batch in which less than this share of the tokens repeats runs as it is, on the attention that suits it.
LEAST_SHARE = 1 / 16
# Other kernels may run long rows faster than ours does. So that share grows with the length, up to this.
_LONG, _LEAST_SHARE_OF_LONG = 32768, 1 / 3


class Node(NamedTuple):
    """The `members` are examples that have the same tokens from `start` to `end`, and before."""

    parent: int
    start: int
    end: int
    members: Sequence[int]


@dataclass(frozen=True)
class Prefixes:
    """It holds a forest whose nodes come depth first, and the lengths of the examples in it."""

    nodes: list[Node]
    lengths: list[int]

    @property
    def repeats(self) -> int:
        """Returns how many tokens need not be computed."""
        return sum((len(node.members) - 1) * (node.end - node.start) for node in self.nodes)

    @property
    def are_worth_sharing(self) -> bool:
        shares = (max(LEAST_SHARE, _LEAST_SHARE_OF_LONG * min(n / _LONG, 1)) * n for n in self.lengths)
        return self.repeats > 0 and self.repeats >= sum(shares)

    def repeated_pairs(self, window: int | None) -> int:
        """Returns how many pairs of a query and a key the repeats would have, in a window or without one."""

        def up_to(length: int) -> int:
            seen = min(length, window or length)
            return seen * (2 * length - seen + 1) // 2

        return sum((len(node.members) - 1) * (up_to(node.end) - up_to(node.start)) for node in self.nodes)

    def sources(self) -> tuple[Integers, Integers]:
        """Returns, for the examples' tokens in a row, the places in the nodes' tokens, and the reverse.

        The reverse names each token's first copy.
        """
        starts = np.cumsum([0, *self.lengths]).tolist()
        sources, firsts, taken = np.empty(starts[-1], np.int64), [], 0
        for _, start, end, members in self.nodes:
            own = np.arange(taken, taken + end - start)
            for member in members:
                sources[starts[member] + start : starts[member] + end] = own
            firsts.append(own + (starts[members[0]] + start - taken))
            taken += end - start
        return sources, np.concatenate(firsts)


def find_prefixes(
    examples: Sequence[Integers], kinds: Sequence[Hashable] | None = None, shortest: int = SHORTEST
) -> Prefixes:
    """Returns the tree of the examples' values. Examples of different `kinds` share nothing."""
    nodes: list[Node] = []

    def forks(members: Sequence[int], start: int, parent: int) -> list[tuple[list[int], int, int]]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for member in members:
            if len(opening := examples[member][start : start + shortest]):
                kind = None if kinds is None else kinds[member]
                groups[(kind, opening.tobytes()) if len(opening) == shortest else member].append(member)
        return [(group, start, parent) for group in reversed(groups.values())]

    pending = forks(range(len(examples)), 0, -1)
    while pending:
        members, start, parent = pending.pop()
        first, end = examples[members[0]], min(len(examples[member]) for member in members)
        for member in members[1:]:
            differs = first[start:end] != examples[member][start:end]
            end = start + int(differs.argmax()) if differs.any() else end
        nodes.append(Node(parent, start, end, members))
        if len(members) > 1:
            pending += forks(members, end, len(nodes) - 1)
    return Prefixes(nodes, [len(example) for example in examples])
