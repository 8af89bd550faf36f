"""These kernels run Mamba-2's scan in chunks, over segments of any length.

After Dao and Gu, "Transformers are SSMs". For one chunk of one head, with the steps dt, the entering state S,
the decays d from the chunk's start, e to its end and L between its tokens:

    S <- d[-1] S + (e * dt * X)' B        out = d * C S' + (L * C B') (dt * X) + skip * X

The first runs in order, and stores the state that enters each chunk. The second runs for all chunks at once.
The backward pass makes the states again. Each value is written by one program, and is read only by later
kernels, but for the states that a prefix tree's nodes hand on. Each run gives the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.triton import Kernel
from ..forks import handover
from ..launch import ceil_div, launch
from .gradients import mamba_heads_backward_kernel, mamba_shared_backward_kernel
from .scans import mamba_output_kernel, mamba_states_kernel
from .steps import FACTORS, mamba_steps_kernel

# A program sums the gradient of B or C over at most so many heads.
_MOST_HEADS = 8


class Tiles(NamedTuple):
    size: int  # The tokens of a chunk. A program takes as many values, and as much of the state, at a time.
    warps: int
    stages: int  # Of the loops over chunks and over heads, which load their tiles ahead.


def tiles(itemsize: int) -> Tiles:
    if itemsize == 4:  # Exact fp32 products use no tensor cores, and large ones take long to compile.
        return Tiles(32, 8, 1)
    return Tiles(64, 4, 1 if torch.version.hip else 3)


class Scan:
    """Launches the kernels for one set of inputs. A row of `xbc` has x's heads, B's groups, and then C's."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        cu_seqlens: Tensor,
        sizes: tuple[int, int, int, int],
        limits: tuple[float, float],
        nodes: Tensor | None = None,
    ) -> None:
        """`sizes` are the number and size of the heads, and of the groups. `nodes` are a prefix tree's."""
        self.nodes = nodes
        self.xbc, self.dt, self.a_log, self.dt_bias, self.skip = (x.contiguous() for x in inputs)
        self.heads, self.size, self.groups, self.state_size = sizes
        self.cu_seqlens, self.segments, self.limits = cu_seqlens, cu_seqlens.shape[0] - 1, limits
        self.widths = [self.heads * self.size, *[self.groups * self.state_size] * 2]
        self.x, self.b, self.c = self.xbc.split_with_sizes(self.widths, 1)
        self.tiles = tiles(self.xbc.itemsize)
        tile = self.tiles.size
        self.chunks = len(self.xbc) // tile + self.segments
        self.parts, self.state_parts = ceil_div(self.size, tile), ceil_div(self.state_size, tile)
        self.group = self.heads // self.groups
        self.shared = (self.xbc.shape[1], self.heads, self.group, self.size, self.state_size, tile)

    def _launch(self, kernel: Kernel, programs: int, *arguments: object) -> None:
        # A tile that is both multiplied and read into registers needs one stage: see kernels/delta_rule.
        launch(kernel, (programs,), *arguments, *self.shared, num_warps=self.tiles.warps, num_stages=1)

    def _factors(self) -> Tensor:
        """Returns the steps and decays of each chunk and head."""
        programs, tile = self.chunks * self.heads, self.tiles.size
        factors = self.xbc.new_empty((programs, FACTORS.value, tile), dtype=torch.float32)
        tensors = (self.dt, self.a_log, self.dt_bias, factors, self.cu_seqlens)
        launch(
            mamba_steps_kernel,
            (programs,),
            *tensors,
            self.segments,
            *self.limits,
            self.heads,
            tile,
            num_warps=1,
        )
        return factors

    def _states(self, values: Tensor, keys: Tensor, factors: Tensor, is_reversed: bool) -> Tensor:
        tile, parts = self.tiles.size, self.parts * self.state_parts
        states = self.xbc.new_empty((self.chunks * self.heads, parts, tile, tile))
        programs = self.segments * self.heads * parts
        tree = handover(self.nodes, programs, tile * tile)
        arguments = (values, keys, factors, states, self.cu_seqlens, *tree, is_reversed, self.tiles.stages)
        self._launch(mamba_states_kernel, programs, *arguments)
        return states

    def forward(self) -> Tensor:
        out, factors = self.xbc.new_empty((len(self.xbc), self.widths[0])), self._factors()
        states = self._states(self.x, self.b, factors, False)
        tensors = (self.x, self.b, self.c, self.skip, factors, states, out, self.cu_seqlens)
        self._launch(mamba_output_kernel, self.chunks * self.heads * self.parts, *tensors, self.segments)
        return out

    def _shared_gradients(self, dout: Tensor, factors: Tensor, states: Tensor, dstates: Tensor) -> Tensor:
        """Returns the gradients of B and C, which all the heads of a group add to, as (2, tokens, width)."""
        heads = max(count for count in range(1, _MOST_HEADS + 1) if self.group % count == 0)
        shares = factors.new_empty((2, len(dout), self.groups, self.group // heads, self.state_size))
        programs = self.chunks * (self.heads // heads) * self.state_parts
        for is_of_b, other, state, out in (
            (True, self.c, dstates, shares[0]),
            (False, self.b, states, shares[1]),
        ):
            tensors = (self.x, other, dout, factors, state, out, self.cu_seqlens)
            self._launch(
                mamba_shared_backward_kernel,
                programs,
                *tensors,
                self.segments,
                is_of_b,
                heads,
                self.tiles.stages,
            )
        return shares.sum(3).flatten(2)

    def backward(self, dout: Tensor) -> list[Tensor]:
        """Returns the gradients of xbc, dt, `a_log`, `dt_bias` and `skip`."""
        dout, factors = dout.contiguous(), self._factors()
        states = self._states(self.x, self.b, factors, False)
        dstates = self._states(dout, self.c, factors, True)
        dxbc, ddt = torch.empty_like(self.xbc), torch.empty_like(self.dt)
        dx, dbc = dxbc.split_with_sizes([self.widths[0], 2 * self.widths[1]], 1)
        partial = factors.new_empty((self.chunks, 3, self.heads))
        self._launch(
            mamba_heads_backward_kernel,
            self.chunks * self.heads,
            *(self.x, self.b, self.c, self.a_log, self.skip, dout, factors, states, dstates),
            *(dx, ddt, partial, self.cu_seqlens, self.segments),
        )
        torch.unflatten(dbc, 1, (2, -1)).copy_(
            self._shared_gradients(dout, factors, states, dstates).transpose(0, 1)
        )
        weights = self.a_log, self.dt_bias, self.skip
        return [dxbc, ddt, *(x.to(weight.dtype) for x, weight in zip(partial.sum(0), weights, strict=True))]
