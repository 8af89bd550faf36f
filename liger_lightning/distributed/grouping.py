"""Moves rows that open alike into the same microbatch, where the model computes their opening once."""

from collections.abc import Sequence

import numpy as np

from .dealing import even_groups

# An opening is a run of so many tokens that these rows have in common, after any that they shared before it.
Opening = tuple[int, Sequence[int]]
# Another deal must leave the slowest rank no more than this share of its work.
_WORTH_IT = 0.98


def group_alike(
    dealt: list[np.ndarray],
    work: np.ndarray,
    tokens: np.ndarray,
    size: int,
    openings: Sequence[Opening],
    room: int = 0,
) -> list[np.ndarray] | None:
    """Returns a deal with as many rows for each rank, or None unless it is faster and needs no more memory.

    `openings` are the forks of a prefix tree, depth first. A microbatch of `room` tokens is known to fit.
    """
    if not openings:
        return None
    fork = np.full(len(work), len(openings))  # This is the last that each row passes.
    for number, (_, members) in enumerate(openings):
        fork[list(members)] = number
    before = [[rows[start : start + size] for start in range(0, len(rows), size)] for rows in dealt]
    parts = _cut_in_order(fork, work, [len(part) for own in before for part in own])
    loads = _totals(parts, work, openings)
    full = np.flatnonzero([len(part) == size for part in parts])
    shares = even_groups(loads[full], [len(rows) // size for rows in dealt])
    # Under FSDP, ranks meet in every microbatch, so the heavy ones run side by side.
    after = [[parts[n] for n in sorted(full[own], key=loads.__getitem__)] for own in shares]
    short = iter(part for part in parts if len(part) < size)
    for own, rows in zip(after, dealt, strict=True):
        own += [next(short)] if len(rows) % size else []
    old_work, (new_work, new_peak) = (
        _costs(before, work, tokens, openings)[0],
        _costs(after, work, tokens, openings),
    )
    if new_work > _WORTH_IT * old_work or new_peak > max(room, _costs(before, work, tokens, ())[1]):
        return None
    return [np.concatenate([rows[:0], *own]) for own, rows in zip(after, dealt, strict=True)]


def _cut_in_order(fork: np.ndarray, work: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Returns runs of these sizes in the tree's order. A fork's rows are spread evenly over its runs."""
    part_of = np.empty(len(fork), dtype=np.int64)
    part_of[np.argsort(fork, kind="stable")] = np.repeat(np.arange(len(sizes)), sizes)
    for number in np.unique(fork):
        rows = np.flatnonzero(fork == number)
        parts, counts = np.unique(part_of[rows], return_counts=True)
        for part, own in zip(parts, even_groups(work[rows], counts.tolist()), strict=True):
            part_of[rows[own]] = part
    return [np.flatnonzero(part_of == part) for part in range(len(sizes))]


def _totals(parts: list[np.ndarray], values: np.ndarray, openings: Sequence[Opening]) -> np.ndarray:
    """Returns each part's sum of its rows' values, less a unit for each token that it need not compute."""
    part_of = np.empty(len(values), dtype=np.int64)
    for number, rows in enumerate(parts):
        part_of[rows] = number
    totals = np.array([values[rows].sum() for rows in parts], dtype=np.int64)
    for length, members in openings:
        totals -= length * np.maximum(np.bincount(part_of[list(members)], minlength=len(parts)) - 1, 0)
    return totals


def _costs(
    deal: list[list[np.ndarray]], work: np.ndarray, tokens: np.ndarray, openings: Sequence[Opening]
) -> tuple[int, int]:
    """Returns the slowest rank's work, and the tokens that the largest microbatch computes."""
    parts, ranks = [part for own in deal for part in own], [n for n, own in enumerate(deal) for _ in own]
    slowest = np.bincount(ranks, _totals(parts, work, openings)).max()
    return int(slowest), int(_totals(parts, tokens, openings).max())
