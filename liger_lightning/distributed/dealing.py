"""Deals a step's rows to ranks, and cuts each rank's rows into microbatches, so that their work is even.

Every rank computes the whole deal for itself. Work is in integers and every sort is stable, so all agree.
"""

import heapq

import numpy as np

# At about this length, attention over a sequence costs as much as the rest of a model of 1B to 8B.
_BREAK_EVEN_LENGTH = 32768
# Groups that are this close to the mean are left as they are.
_EVEN_ENOUGH = 1.005
_SWAPS_PER_GROUP = 2


def sequence_work(lengths: np.ndarray) -> np.ndarray:
    """Returns each sequence's work in a typical transformer, in tokens: its own, and attention's square."""
    return lengths + lengths * lengths // _BREAK_EVEN_LENGTH


def deal(
    work: np.ndarray, tokens: np.ndarray, ranks: int, microbatch: int, padded: bool = False
) -> list[np.ndarray]:
    """Returns each rank's rows, as indices, in an order whose every `microbatch` rows run together.

    Each rank gets as many rows as it would in turn, and no microbatch holds more tokens than the largest
    would then. `padded` says that a microbatch computes every row at the length of its longest.
    """
    in_turn = [np.arange(rank, len(work), ranks) for rank in range(ranks)]
    shares = even_groups(work, [len(rows) for rows in in_turn])
    dealt = [rows[_microbatch_order(work[rows], microbatch, padded)] for rows in shares]
    peak, allowed = (_most_tokens(tokens, each, microbatch, padded) for each in (dealt, in_turn))
    return dealt if peak <= allowed else in_turn


def _most_tokens(tokens: np.ndarray, shares: list[np.ndarray], size: int, padded: bool) -> int:
    """Returns the tokens in the largest microbatch, with any padding."""
    lengths = [tokens[rows].tolist() for rows in shares]
    parts = (own[start : start + size] for own in lengths for start in range(0, len(own), size))
    return max(max(part) * len(part) if padded else sum(part) for part in parts)


def _microbatch_order(work: np.ndarray, size: int, padded: bool) -> np.ndarray:
    """Returns an order for one rank's rows. Only the last microbatch may have fewer than `size`."""
    if len(work) <= size:
        return np.arange(len(work))
    # Like lengths waste the least padding. Under FSDP, ranks meet in every microbatch, and so single rows
    # are sorted too: the long ones then run side by side.
    if padded or size == 1:
        return np.argsort(work, kind="stable")
    sizes = [min(size, len(work) - start) for start in range(0, len(work), size)]
    groups = even_groups(work, sizes)
    return np.concatenate(sorted(groups, key=lambda rows: (-len(rows), work[rows].sum())))


def even_groups(work: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Returns groups of these sizes, of which the heaviest has little more work than it must."""
    group_of = np.empty(len(work), dtype=np.int64)
    # Each row, heaviest first, joins the lightest group that has room. Among equals, that is the smallest.
    open_groups = sorted((0, size, group) for group, size in enumerate(sizes) if size)
    for row in np.argsort(-work, kind="stable").tolist():
        load, room, group = heapq.heappop(open_groups)
        group_of[row] = group
        if room > 1:
            heapq.heappush(open_groups, (load + int(work[row]), room - 1, group))
    _lighten_heaviest(work, group_of, len(sizes))
    return np.split(np.argsort(group_of, kind="stable"), np.cumsum(sizes)[:-1])


def _lighten_heaviest(work: np.ndarray, group_of: np.ndarray, count: int) -> None:
    """Swaps rows between the heaviest group and others, in `group_of`, for as long as that helps."""
    loads = np.zeros(count, dtype=np.int64)
    np.add.at(loads, group_of, work)
    even_enough = _EVEN_ENOUGH * int(loads.sum()) / count
    for _ in range(_SWAPS_PER_GROUP * count):
        heaviest = loads.argmax()
        if loads[heaviest] <= even_enough:
            return
        own = np.flatnonzero(group_of == heaviest)
        moved = work[own, None] - work
        # For each swap, this is the load of the heavier of its two groups afterwards.
        heavier = np.maximum(loads[heaviest] - moved, loads[group_of] + moved)
        index, taken = divmod(int(heavier.argmin()), len(work))
        if heavier[index, taken] >= loads[heaviest]:
            return
        other = group_of[taken]
        loads[heaviest] -= moved[index, taken]
        loads[other] += moved[index, taken]
        group_of[own[index]], group_of[taken] = other, heaviest
