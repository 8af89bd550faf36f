"""These kernels run the gated delta rule in chunks, over segments of any length.

After Yang and others, "Parallelizing Linear Transformers with the Delta Rule over Sequence Length" and "Gated
Delta Networks". For one chunk of one head, with unit keys K, scaled unit queries Q, the entering state S, the
decays d from the chunk's start, e to its end and D between its tokens:

    solver = inverse(I + beta * strictly_lower(D * K K')) diag(beta)        scores = D * Q K'
    U = solver (V - d * K S)        out = d * Q S + scores U        S <- d[-1] S + K' (e * U)

The first line runs for all chunks at once, and the second in order. The forward pass stores no state: the
backward pass scans again for them. No sum is atomic, so each run gives the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.triton import Kernel
from ..forks import handover
from ..launch import ceil_div, launch, power_of_two
from .chunks import FACTORS, delta_chunks_kernel
from .gradients import delta_keys_backward_kernel, delta_queries_backward_kernel
from .scans import delta_scan_backward_kernel, delta_scan_kernel


class Tiles(NamedTuple):
    chunk: int  # Tokens.
    step: int  # The values of a head that a program takes at a time.
    warps: int
    scan_stages: int


def tiles(itemsize: int) -> Tiles:
    if itemsize == 4:  # Exact fp32 products use no tensor cores, and large ones take long to compile.
        return Tiles(32, 32, 8, 1)
    return Tiles(64, 64, 4, 1 if torch.version.hip else 2)  # AMD's cards have 64 KiB of shared memory.


class DeltaRule:
    """Launches the kernels for one set of inputs. A row of `qkv` has all heads of q, then of k, then of v."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        cu_seqlens: Tensor,
        sizes: tuple[int, int, int, int],
        eps: float,
        nodes: Tensor | None = None,
    ) -> None:
        """`sizes` are the number and size of the keys' heads, and of the values'. `nodes` are a tree's."""
        qkv, a, b, a_log, dt_bias = inputs
        key_heads, key_size, self.heads, self.value_size = sizes
        self.qkv, self.cu_seqlens, self.eps, self.nodes = qkv.contiguous(), cu_seqlens, eps, nodes
        self.a, self.b, self.a_log, self.dt_bias = map(Tensor.contiguous, (a, b, a_log, dt_bias))
        self.widths = [key_heads * key_size, key_heads * key_size, self.heads * self.value_size]
        self.q, self.k, self.v = self.qkv.split_with_sizes(self.widths, 1)
        self.tiles = tiles(qkv.itemsize)
        chunk, step = self.tiles[:2]
        self.segments, self.parts = cu_seqlens.shape[0] - 1, ceil_div(self.value_size, step)
        self.chunks = (qkv.shape[0] // chunk + self.segments) * self.heads
        self.key_size, self.key_width = key_size, max(power_of_two(key_size), step)
        self.group = self.heads // key_heads
        self.shared = (qkv.shape[1], self.heads, self.group, key_size, self.key_width, chunk)

    def _launch(self, kernel: Kernel, programs: int, stages: int, *arguments: object) -> None:
        launch(kernel, (programs,), *arguments, *self.shared, num_warps=self.tiles.warps, num_stages=stages)

    def _scan(self, kernel: Kernel, *tensors: Tensor | None) -> None:
        programs = self.segments * self.heads * self.parts
        tree = handover(self.nodes, programs, self.tiles.step * self.key_width)
        arguments = (self.q, self.k, *tensors, self.cu_seqlens, *tree, self.value_size, self.tiles.step)
        self._launch(kernel, programs, self.tiles.scan_stages, *arguments)

    def _gradient(self, kernel: Kernel, grad: Tensor, *tensors: Tensor) -> None:
        sizes = (self.segments, grad.stride(0), self.value_size, self.parts, self.tiles.step)
        arguments = (self.q, self.k, *tensors, self.cu_seqlens, *sizes)
        # One stage. With more, Triton 3.6 on Hopper gives a tile that is both multiplied and read into
        # registers one buffer too few, and loads the next into it while the product is still running.
        self._launch(kernel, self.chunks, 1, *arguments)

    def _for_each_chunk(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.qkv.new_empty((self.chunks, *shape), dtype=dtype)

    def tables(self) -> list[Tensor]:
        """Returns each chunk's factors, solver and scores, which both passes need."""
        chunk = self.tiles.chunk
        factors = self._for_each_chunk(FACTORS.value, chunk, dtype=torch.float32)
        tables = [factors, self._for_each_chunk(chunk, chunk), self._for_each_chunk(chunk, chunk)]
        inputs = (self.q, self.k, self.a, self.b, self.a_log, self.dt_bias)
        self._launch(
            delta_chunks_kernel, self.chunks, 1, *inputs, *tables, self.cu_seqlens, self.segments, self.eps
        )
        return tables

    def forward(self) -> Tensor:
        out = self.qkv.new_empty((self.qkv.shape[0], self.heads, self.value_size))
        self._scan(delta_scan_kernel, self.v, *self.tables(), out, None, None)
        return out

    def backward(self, dout: Tensor) -> list[Tensor]:
        """Returns the gradients of qkv, a, b, `a_log` and `dt_bias`."""
        chunk, values, tables = self.tiles.chunk, self.parts * self.tiles.step, self.tables()
        states, dstates = (self._for_each_chunk(values, self.key_width) for _ in range(2))
        updates, dout = self._for_each_chunk(values, chunk), dout.contiguous()
        dqkv, da, db = map(torch.empty_like, (self.qkv, self.a, self.b))
        dq, dk, dv = dqkv.split_with_sizes(self.widths, 1)
        self._scan(delta_scan_kernel, self.v, *tables, None, states, updates)
        self._scan(delta_scan_backward_kernel, dout, *tables, dv, dstates)
        factors = tables[0]
        del tables

        if self.group > 1:  # Each value head gives its own share.
            shares = dqkv.new_empty((len(dqkv), 2 * self.heads * self.key_size))
            dq, dk = shares.chunk(2, 1)
        passed = self._for_each_chunk(2, chunk, chunk), self._for_each_chunk(chunk, dtype=torch.float32)
        partial = factors.new_empty((self.chunks // self.heads, 2, self.heads))
        self._gradient(
            delta_queries_backward_kernel, dq, self.b, dout, dv, factors, states, updates, dq, db, *passed
        )
        inputs = (self.a, self.a_log, self.dt_bias, dv, factors, states, dstates, updates)
        self._gradient(delta_keys_backward_kernel, dk, *inputs, *passed, dk, da, partial)
        if self.group > 1:
            summed = dqkv[:, : 2 * self.widths[0]].unflatten(1, (-1, self.key_size))
            torch.sum(shares.unflatten(1, (-1, self.group, self.key_size)), 2, out=summed)
        da_log, dbias = partial.sum(0).unbind()
        return [dqkv, da, db, da_log.to(self.a_log.dtype), dbias.to(self.dt_bias.dtype)]
