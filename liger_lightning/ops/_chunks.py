"""This module cuts segments into chunks, for recurrences that PyTorch runs a chunk at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._convolution import segment_of_each
from ._rows import place_rows, take_rows

CHUNK = 64


class Chunks(NamedTuple):
    """Each segment starts a chunk, and zeros fill what is left over. No shape depends on the boundaries."""

    size: int
    places: Tensor  # Of the tokens, among the rows of all chunks.
    is_first: Tensor  # Whether each chunk starts a segment.

    @classmethod
    def of(cls, cu_seqlens: Tensor, tokens: int) -> "Chunks":
        segments, device = len(cu_seqlens) - 1, cu_seqlens.device
        size = min(CHUNK, tokens + 1)  # A probe has few tokens.
        first_chunks = cu_seqlens[:-1] // size + torch.arange(segments, device=device)
        shifts = first_chunks * size - cu_seqlens[:-1]
        places = torch.arange(tokens, device=device) + shifts[segment_of_each(cu_seqlens, tokens)]
        is_first = torch.zeros(tokens // size + segments, dtype=torch.bool, device=device)
        return cls(size, places, is_first.index_fill_(0, first_chunks, True))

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
