"""This module cuts segments into chunks, for recurrences that PyTorch runs a chunk at a time."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ._convolution import segment_of_each
from ._forks import Forks
from ._rows import place_rows, take_rows

CHUNK = 64


class Chunks(NamedTuple):
    """Each segment starts a chunk, and zeros fill what is left over. No shape depends on the boundaries."""

    size: int
    places: Tensor  # Of the tokens, among the rows of all chunks.
    is_first: Tensor  # Whether each chunk starts a segment.
    # For the first chunk of each segment that has a parent, it has the chunk that follows the parent's last.
    resumes: dict[int, int]

    @classmethod
    def of(cls, cu_seqlens: Tensor, tokens: int, forks: Forks) -> "Chunks":
        if forks.nodes is not None and not forks.parents:
            raise RuntimeError("this recurrence has no kernel that reads a prefix tree on the device")
        segments, device = len(cu_seqlens) - 1, cu_seqlens.device
        size = min(CHUNK, tokens + 1)  # A probe has few tokens.
        first_chunks = cu_seqlens[:-1] // size + torch.arange(segments, device=device)
        shifts = first_chunks * size - cu_seqlens[:-1]
        places = torch.arange(tokens, device=device) + shifts[segment_of_each(cu_seqlens, tokens)]
        is_first = torch.zeros(tokens // size + segments, dtype=torch.bool, device=device)
        firsts = [start // size + node for node, start in enumerate(accumulate(forks.lengths, initial=0))]
        resumes = {
            firsts[node]: firsts[parent + 1] for node, parent in enumerate(forks.parents) if parent >= 0
        }
        return cls(size, places, is_first.index_fill_(0, first_chunks, True), resumes)

    @property
    def carries_states(self) -> bool:
        """Returns False if each segment is one chunk that starts from zero, as in a probe."""
        return len(self.places) >= self.size or bool(self.resumes)

    def entering(self, chunk: int, state: Tensor, kept: dict[int, Tensor]) -> Tensor:
        """Returns the state that enters a chunk, given the one that left the chunk before it.

        It is called for each chunk in turn, and `kept` gathers the states at which the tree forks.
        """
        if chunk in self.resumes.values():
            kept[chunk] = state
        if chunk in self.resumes:
            return kept[self.resumes[chunk]]
        return torch.where(self.is_first[chunk], 0, state)

    def cut(self, x: Tensor) -> Tensor:
        """Returns x, (tokens, heads, size), as (chunks, heads, tokens, size)."""
        rows = place_rows(x, self.places, len(self.is_first) * self.size)
        return torch.unflatten(rows, 0, (len(self.is_first), self.size)).transpose(1, 2)

    def joined(self, x: Tensor) -> Tensor:
        """Undoes `cut`."""
        return take_rows(x.transpose(1, 2).flatten(0, 1), self.places)

    def decays_between(self, logs: Tensor) -> Tensor:
        """Returns the decay from each token to itself and to each later one, which has the row."""
        # Each gap is summed on its own. A difference of running sums would lose small ones after a large one.
        return logs.expand(-1, -1, -1, self.size).tril(-1).cumsum(2).exp().tril()
