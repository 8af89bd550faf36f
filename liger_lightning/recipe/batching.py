"""Decides which rows each step, rank, microbatch and evaluation gets."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..distributed import dealing
from ..distributed.grouping import group_alike
from ..monitor.flops import FlopCosts
from ..rewrite.core.prefixes import Prefixes, find_prefixes
from .data.feed import Feed
from .ranks import Ranks

# Dealing takes time, so estimates of memory and padding deal only this many steps.
_STEPS_DEALT = 64
# Rows are grouped by their openings only if that helps in one of the first so many steps.
_STEPS_TRIED = 8


@dataclass
class Batching:
    """Every rank must come to the same deal, so it follows from the recipe and the number of ranks alone."""

    ranks: Ranks
    train: Feed
    eval: Feed | None
    step_size: int  # Rows in a step, over all ranks.
    eval_size: int | None  # Rows in a rank's evaluation batch; None for the microbatch's.
    eval_limit: int  # Batches in an evaluation; -1 for all.
    costs: FlopCosts | None  # The model's, where they are known.
    skips_padding: bool
    kept_apart_by: str | None = None  # What may keep the model from sharing prefixes in training.
    microbatch: int = 1
    _row_work: dict[Feed, np.ndarray] = field(default_factory=dict, init=False)
    _rooms: dict[int, int] = field(default_factory=dict, init=False)  # By the microbatch's size.

    @property
    def data_parallel(self) -> tuple[int, int]:
        """Returns this rank's place among those that read different rows, and their number."""
        return self.ranks.rank // self.ranks.per_row, self.ranks.count // self.ranks.per_row

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.step_size / self.data_parallel[1])

    @property
    def microbatches(self) -> int:
        return math.ceil(self.rows_per_rank / self.microbatch)

    @property
    def eval_microbatch(self) -> int:
        return self.eval_size or self.microbatch

    def step_rows(self, step: int) -> np.ndarray:
        """Returns the rows of a step, for all ranks together."""
        return self.train.rows(step, self.step_size)

    def eval_rows(self) -> list[np.ndarray]:
        """Returns the rows of each batch of an evaluation, for all ranks together."""
        assert self.eval is not None
        size = self.eval_microbatch * self.data_parallel[1]
        count = self.eval.steps_per_epoch(size)
        count = count if self.eval_limit < 0 else min(count, self.eval_limit)
        return [self.eval.rows(step + 1, size) for step in range(count)]

    def own_step_rows(self, step: int) -> np.ndarray:
        """Returns this rank's share of a step, one microbatch after another."""
        return self._shares(self.train, self.step_rows(step), self.microbatch)[self.data_parallel[0]]

    def own_eval_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns this rank's share of an evaluation's batch."""
        assert self.eval is not None
        return self._shares(self.eval, rows, self.eval_microbatch)[self.data_parallel[0]]

    def prefetch(self, steps: range) -> None:
        """Tells the feeds which microbatches this rank will run in these steps, and in each evaluation."""
        self.train.expect(rows for step in steps for rows in _cut(self.own_step_rows(step), self.microbatch))
        if self.eval is not None and self.eval.images:
            self.eval.expect(itertools.cycle(map(self.own_eval_rows, self.eval_rows())))

    def microbatch_rows(self, steps: Sequence[int], size: int) -> Iterator[np.ndarray]:
        """Yields the rows of each microbatch, on all ranks, in the first few of these steps."""
        for step in steps[:_STEPS_DEALT]:
            for rows in self._shares(self.train, self.step_rows(step), size):
                yield from _cut(rows, size)

    def microbatch_lengths(self, steps: Sequence[int], size: int) -> Iterator[np.ndarray]:
        return (self.train.row_lengths[rows] for rows in self.microbatch_rows(steps, size))

    def microbatch_prefixes(self, steps: Sequence[int]) -> Iterator[Prefixes]:
        for rows in self.microbatch_rows(steps[:_STEPS_TRIED], self.microbatch):
            yield find_prefixes([ids for row in rows for ids in self.train.token_ids(row)])

    def largest_first(self, steps: Sequence[int], size: int) -> list[int]:
        """Returns the steps, sorted by the tokens that their largest microbatch has at the least."""
        count = self.data_parallel[1] * math.ceil(self.rows_per_rank / size)

        def least_peak(step: int) -> float:
            tokens = np.sort(self.train.row_lengths[self.step_rows(step)])
            if self._pads(self.train):
                return float(tokens[-1] * min(size, len(tokens)))
            return float(max(tokens.sum() / count, tokens[-1] + tokens[:-1][: size - 1].sum()))

        return sorted(steps, key=least_peak, reverse=True)

    def _pads(self, feed: Feed) -> bool:
        return not (self.skips_padding or feed.packed)

    def _shares(self, feed: Feed, rows: np.ndarray, microbatch: int) -> list[np.ndarray]:
        dealt = self._deal(feed, rows, microbatch)
        if feed is self.train and (room := self._room_for_groups(microbatch)):
            dealt = self._grouped(rows, dealt, microbatch, room) or dealt
        return [rows[own] for own in dealt]

    def _room_for_groups(self, size: int) -> int:
        """Returns the tokens of the first steps' largest microbatch, or 0 if grouping helps in none."""
        if size not in self._rooms:
            feed, self._rooms[size] = self.train, 0
            if 1 < size < self.step_size and not (self.kept_apart_by or feed.packed):
                steps = map(
                    self.step_rows, range(1, min(_STEPS_TRIED, feed.steps_per_epoch(self.step_size)) + 1)
                )
                deals = [(rows, self._deal(feed, rows, size)) for rows in steps]
                parts = (part for rows, dealt in deals for own in dealt for part in _cut(rows[own], size))
                room = max(int(feed.row_lengths[part].sum()) for part in parts)
                self._rooms[size] = room if any(self._grouped(*deal, size, room) for deal in deals) else 0
        return self._rooms[size]

    def _grouped(
        self, rows: np.ndarray, dealt: list[np.ndarray], size: int, room: int
    ) -> list[np.ndarray] | None:
        nodes = find_prefixes([self.train.token_ids(row)[0] for row in rows]).nodes
        openings = [(node.end - node.start, node.members) for node in nodes if len(node.members) > 1]
        work, tokens = self._row_work[self.train][rows], self.train.row_lengths[rows]
        return group_alike(dealt, work, tokens, size, openings, room)

    def _deal(self, feed: Feed, rows: np.ndarray, microbatch: int) -> list[np.ndarray]:
        if feed not in self._row_work:
            self._row_work[feed] = feed.row_sums(self._sequence_work)
        work, tokens = self._row_work[feed][rows], feed.row_lengths[rows]
        return dealing.deal(work, tokens, self.data_parallel[1], microbatch, self._pads(feed))

    def _sequence_work(self, lengths: np.ndarray) -> np.ndarray:
        return self.costs.in_tokens(lengths) if self.costs else dealing.sequence_work(lengths)


def _cut(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
