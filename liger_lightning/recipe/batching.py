"""Decides which rows each step, rank, microbatch and evaluation gets."""

import math
from dataclasses import dataclass

import numpy as np

from .data.feed import Feed
from .ranks import Ranks


@dataclass
class Batching:
    ranks: Ranks
    train: Feed
    eval: Feed | None
    step_size: int  # Rows in a step, over all ranks.
    eval_size: int | None  # Rows in a rank's evaluation batch; None for the microbatch's.
    eval_limit: int  # Batches in an evaluation; -1 for all.
    microbatch: int = 1

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.step_size / self.ranks.count)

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
        size = self.eval_microbatch * self.ranks.count
        count = self.eval.steps_per_epoch(size)
        count = count if self.eval_limit < 0 else min(count, self.eval_limit)
        return [self.eval.rows(step + 1, size) for step in range(count)]

    def own(self, rows: np.ndarray) -> np.ndarray:
        """Returns this rank's share of `rows`."""
        return rows[self.ranks.rank :: self.ranks.count]
