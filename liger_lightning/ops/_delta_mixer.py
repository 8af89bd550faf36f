"""This module holds a gated delta rule layer's settings, and its steps from projections to gated norm."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._cache import Cache
from ._cached_recurrences import cached_convolution, cached_delta_rule
from ._convolution import convolve
from ._delta_rule import DeltaHeads, delta_rule
from ._forks import NO_FORKS, Forks
from ._rows import place_rows, take_rows


class DeltaSegments(NamedTuple):
    """These are the segments that the convolution and the rule run on."""

    cu_seqlens: Tensor
    places: Tensor | None = None  # Of the tokens among `slots` rows, where zeros lie between them.
    slots: int = 0
    cache: Cache | None = None  # The pass is one of decoding.
    forks: Forks = NO_FORKS

    @classmethod
    def with_holes(cls, cu_seqlens: Tensor, index: Tensor, slots: int) -> "DeltaSegments":
        """Padding inside an example is an input of zeros: it takes up taps, and the state decays over it."""
        places = index - index[0]
        return cls(F.pad(places, (0, 1), value=slots)[cu_seqlens].int(), places, slots)

    def spread(self, x: Tensor) -> Tensor:
        """Returns the segments' rows, from the layer's tokens. It is `gathered`'s gradient."""
        return x if self.places is None else place_rows(x, self.places, self.slots)

    def gathered(self, x: Tensor) -> Tensor:
        """Returns the layer's tokens, from the segments' rows. It is `spread`'s gradient."""
        return x if self.places is None else take_rows(x, self.places)


class DeltaMixer(NamedTuple):
    heads: DeltaHeads
    activation: str  # After the convolution.
    # Two projections make, for each key head in turn, its q, k, v and gate, and its b and a. Otherwise four
    # make qkv, the gate, b and a.
    by_head: bool

    def split(self, parts: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Returns qkv, a and b, and the gate as (tokens, heads, size), from the projections' outputs."""
        heads = self.heads
        if self.by_head:
            wide, narrow = (torch.unflatten(part, 1, (heads.key_heads, -1)) for part in parts)
            sizes = [width // heads.key_heads for width in heads.widths]
            *qkv, gate = wide.split_with_sizes([*sizes, sizes[2]], 2)
            b, a = (x.flatten(1) for x in narrow.chunk(2, 2))
            # A view of the gate would keep q, k and v alive twice.
            parts = [torch.cat([x.flatten(1) for x in qkv], 1), gate.contiguous(), b, a]
        return [parts[0], parts[3], parts[2]], parts[1].reshape(-1, heads.value_heads, heads.value_size)

    def join(self, grads: list[Tensor], dgate: Tensor) -> list[Tensor]:
        """Returns the projections' gradients, from those of what `split` gave."""
        (dqkv, da, db), dgate = grads, dgate.flatten(1)
        if not self.by_head:
            return [dqkv, dgate, db, da]
        return [
            torch.cat([torch.unflatten(x, 1, (self.heads.key_heads, -1)) for x in pieces], 2).flatten(1)
            for pieces in ((*dqkv.split_with_sizes(self.heads.widths, 1), dgate), (db, da))
        ]

    def mix(
        self,
        rows: DeltaSegments,
        backend: str,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a_log: Tensor,
        dt_bias: Tensor,
    ) -> Tensor:
        if rows.cache is not None:
            qkv = cached_convolution(rows.cache, qkv, weight, bias, rows.cu_seqlens, self.activation, backend)
            inputs = qkv, a, b, a_log, dt_bias
            return cached_delta_rule(rows.cache, inputs, self.heads, rows.cu_seqlens, backend)
        qkv, a, b = map(rows.spread, (qkv, a, b))
        qkv = convolve(qkv, weight, bias, rows.cu_seqlens, self.activation, backend, rows.forks)
        mixed = delta_rule(qkv, a, b, a_log, dt_bias, self.heads, rows.cu_seqlens, backend, rows.forks)
        return rows.gathered(mixed)
