"""This module captures CUDA graphs that share their memory."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._compat.graphs import borrowed, leave_pool

_MIB = 2**20
_LEAST_SLAB = 16 * _MIB
# torch keeps pointers to a graph whose capture was voided.
_voided: list[torch.cuda.CUDAGraph] = []


@contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device, stream: torch.cuda.Stream
) -> Iterator[None]:
    """Captures a graph. Unlike `torch.cuda.graph`, it neither waits for the device nor empties its cache."""
    collects = gc.isenabled()
    with torch.cuda.device(device), torch.cuda.stream(stream):
        # The strict modes would let a call in another thread, such as a loader's, void the capture.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()
            try:
                graph.capture_end()
            except RuntimeError:
                _voided.append(graph)
                leave_pool(device, pool)
                with suppress(RuntimeError):  # The random generator leaves its capture mode when one ends.
                    _voided.append(_tiny_graph(device, stream))
                raise


def _tiny_graph(device: torch.device, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="relaxed")
        x = torch.ones((16, 16), dtype=torch.float16, device=device)
        F.linear(x @ x, x, x[0])
        graph.capture_end()
    return graph


@cache
def _capture_stream(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """Returns the stream for captures, and a graph that must stay alive.

    cuBLAS has made the stream's workspace in that graph's pool, where it pins no other pool.
    """
    stream = torch.cuda.Stream(device)
    return stream, _tiny_graph(device, stream)


class Pool:
    """Its graphs never run at the same time. What one capture has freed, the next one takes again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, _capture_stream(device)[0]
        self.handle = torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.bytes = self.slabs = 0
        self._callers_stream = torch.cuda.current_stream(device)
        torch.cuda.empty_cache()  # This frees the eager steps' activations, which a capture cannot do.

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        """Yields the function that replays what the block has launched."""
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        self.graphs.append(graph)
        self._callers_stream = torch.cuda.current_stream(self.device)
        with _capturing(graph, self.handle, self.device, self.stream):
            yield graph.replay
        self.bytes += torch.cuda.memory_reserved(self.device) - before

    def outside(self) -> AbstractContextManager[object]:
        """Lets a capture allocate ordinary memory, which no graph takes. It may launch nothing there."""
        return torch.cuda.stream(self._callers_stream)

    def grow_to(self, size: float) -> None:
        """Makes the pool's slabs add up to `size` bytes, during a capture.

        Slabs can be cut up anew for each capacity; blocks of a tensor's own size cannot. Each slab wastes
        its last few megabytes, so they are as few as can be.
        """
        # torch cuts up no block from the size of a user's `max_split_size_mb` on.
        uncut = torch.cuda.memory_stats_as_nested_dict(self.device)["max_split_size"]
        most = uncut - 2 * _MIB if uncut > 0 else math.inf
        held: list[Tensor] = []  # They stay to the end, or each slab would go through all earlier ones.
        while (more := int(min(size - self.slabs, most)) // (2 * _MIB) * 2 * _MIB) >= _LEAST_SLAB:
            before = torch.cuda.memory_reserved(self.device)
            # The allocator takes new memory only once the pool has no such block free.
            for _ in range((self.bytes + self.slabs) // more + 1):
                held.append(torch.empty(more, dtype=torch.uint8, device=self.device))
                if torch.cuda.memory_reserved(self.device) > before:
                    break
            self.slabs += more

    @staticmethod
    def lent(x: Tensor) -> Tensor:
        """Returns `x`, on memory that other graphs of the pool may also use."""
        return borrowed(x)
