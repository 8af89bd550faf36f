"""Plans which whole examples share a row."""

import array
import bisect
import collections
import functools
import heapq
import math

import numpy as np

_SIZES_TRIED = 128


def pack(lengths: np.ndarray, capacity: int, ratio: float | str) -> np.ndarray:
    """Returns each example's row.

    A number asks for that many examples a row on average; `auto` for the most.
    """
    if not isinstance(ratio, str):
        rows = _spread(lengths, capacity, math.ceil(len(lengths) / ratio))
        if rows is not None:
            return rows
    return _fill(lengths, capacity)


def _fill(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Fills one row at a time, with the longest example that fits and leaves a gap that can be filled."""
    # Arrays take a fifth of the memory of lists.
    waiting = collections.defaultdict[int, array.array](functools.partial(array.array, "q"))
    for example, length in enumerate(map(int, lengths)):
        waiting[length].append(example)
    sizes, rows = sorted(waiting), np.empty(len(lengths), dtype=np.int64)
    row, room = 0, capacity
    while sizes:
        longest = bisect.bisect_right(sizes, room) - 1
        if longest < 0:
            row, room = row + 1, capacity
            continue
        # A row starts with the longest example left, so that the hard ones never pile up at the end.
        tried = range(longest, max(longest - _SIZES_TRIED, -1), -1) if room < capacity else ()
        index = next((i for i in tried if (gap := room - sizes[i]) == 0 or gap >= sizes[0]), longest)
        size = sizes[index]
        rows[waiting[size].pop()] = row
        room -= size
        if not waiting[size]:
            del sizes[index]
    return rows


def _spread(lengths: np.ndarray, capacity: int, count: int) -> np.ndarray | None:
    """Gives each example, longest first, to the emptiest of `count` rows. Returns None if one overflows."""
    loads, rows = [(0, row) for row in range(count)], np.empty(len(lengths), dtype=np.int64)
    for example in np.argsort(-lengths, kind="stable").tolist():
        load, row = loads[0]
        load += int(lengths[example])
        if load > capacity:
            return None
        rows[example] = row
        heapq.heapreplace(loads, (load, row))
    return rows
