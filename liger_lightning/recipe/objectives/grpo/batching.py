"""Deals prompts to ranks, and counts microbatches in the replies that those will get."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ....rewrite.core.prefixes import Prefixes, find_prefixes
from ...batching import Batching


@dataclass(kw_only=True)
class GroupBatching(Batching):
    """A step and an evaluation's batch count prompts, and a microbatch counts replies.

    A prompt's replies are one group. They stay on one rank, side by side, so that they share a microbatch.
    """

    generations: int
    max_new_tokens: int
    iterations: int  # So many steps in a row train on the same replies.

    @property
    def prompts_per_rank(self) -> int:
        return math.ceil(self.step_size / self.ranks.count)

    @property
    def rows_per_rank(self) -> int:
        return self.prompts_per_rank * self.generations

    @property
    def eval_microbatch(self) -> int:
        return self.eval_size or self.prompts_per_rank

    def step_rows(self, step: int) -> np.ndarray:
        return super().step_rows((step - 1) // self.iterations + 1)

    def own_step_rows(self, step: int) -> np.ndarray:
        return self.own_eval_rows(self.step_rows(step))

    def own_eval_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.ranks.rank :: self.ranks.count]

    def microbatch_rows(self, steps: Sequence[int], size: int) -> Iterator[np.ndarray]:
        """Yields the prompt of each reply in each microbatch, in the first of these steps."""
        for rank in range(self.ranks.count):
            replies = self.step_rows(steps[0])[rank :: self.ranks.count].repeat(self.generations)
            yield from (replies[start : start + size] for start in range(0, len(replies), size))

    def microbatch_lengths(self, steps: Sequence[int], size: int) -> Iterator[np.ndarray]:
        """Yields the lengths that the rows have if no reply ends early."""
        lengths = self.train.row_lengths
        return (lengths[rows] - 1 + self.max_new_tokens for rows in self.microbatch_rows(steps, size))

    def microbatch_prefixes(self, steps: Sequence[int]) -> Iterator[Prefixes]:
        """Yields what the rows share if no reply ends early, and no two start alike."""
        for rows in self.microbatch_rows(steps, self.microbatch):
            prompts = (self.train.examples(row)[0][0][:-1] for row in rows)
            yield find_prefixes(
                [np.append(ids, np.full(self.max_new_tokens, -1 - n)) for n, ids in enumerate(prompts)]
            )

    def largest_first(self, steps: Sequence[int], size: int) -> list[int]:
        def most_tokens(step: int) -> int:
            return max(lengths.sum() for lengths in self.microbatch_lengths([step], size))

        return sorted(steps, key=most_tokens, reverse=True)
