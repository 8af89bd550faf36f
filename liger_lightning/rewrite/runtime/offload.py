"""With `recompute="offload"`, what a layer saves waits in pinned host memory. Copies overlap the compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor, nn

from ..._compat.training import viewed
from . import host_memory

_LEAST_BYTES = 2**20
_pinned = 0  # This is the most that a forward has asked for. torch keeps it for later ones.


@cache
def _copies(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def host_room() -> float:
    return _pinned + 0.9 * host_memory.available()


def pinned_bytes(size: int) -> int:
    """Returns what a pinned allocation takes, since torch rounds each up to a power of two."""
    return 1 << max(size - 1, 0).bit_length()


def require_room(size: int) -> None:
    global _pinned
    if size > _pinned and size > (room := host_room()):
        raise RuntimeError(
            f"recompute='offload' needs {size / 2**30:.1f} GiB of host memory for this batch, and "
            f"{room / 2**30:.1f} GiB is free. Use fewer tokens in a micro-batch, or recompute='full'."
        )
    _pinned = max(_pinned, size)


@dataclass
class _OffloadedLayer:
    """It holds one layer's tensors.

    Those on the card are let go once their copy has had a layer's time to finish.
    """

    device: torch.device
    earlier: "_OffloadedLayer | None"
    on_card: list[Tensor] = field(default_factory=list)
    on_host: list[Tensor] = field(default_factory=list)
    copied: torch.cuda.Event | None = None

    def add(self, x: Tensor) -> tuple["_OffloadedLayer", int]:
        host, copies = torch.empty_like(x, device="cpu", pin_memory=True), _copies(self.device)
        copies.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(copies):
            self.on_host.append(host.copy_(x, non_blocking=True))
        self.copied = copies.record_event()
        self.on_card.append(x)
        return self, len(self.on_card) - 1

    def wait(self) -> None:
        if self.copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self.copied)
            self.copied = None

    def let_go(self) -> None:
        self.wait()
        self.on_card = []

    def fetch(self) -> None:
        if self.on_card:
            return
        self.on_card = [torch.empty_like(x, device=self.device) for x in self.on_host]
        copies = _copies(self.device)
        copies.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(copies):
            for x, host in zip(self.on_card, self.on_host, strict=True):
                x.copy_(host, non_blocking=True)
        self.copied = copies.record_event()

    def take(self, index: int) -> Tensor:
        self.fetch()
        self.wait()
        if self.earlier is not None:
            self.earlier.fetch()
        x = self.on_card[index]
        if index == len(self.on_host) - 1:  # The backward pass now owns them, and frees each when it is done.
            self.on_card = []
        return x

    def __del__(self) -> None:
        self.wait()  # Their memory is about to be used again.


# A saved tensor stays as it is, or becomes its layer and its place there.
_Packed = Tensor | tuple[_OffloadedLayer, int]


class Offloader:
    """It offloads what the layers save in one forward of a backbone."""

    def __init__(self) -> None:
        self.latest: _OffloadedLayer | None = None

    @contextmanager
    def layer(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda" or not torch.is_grad_enabled():
            yield
            return
        # Saved tensors hold `pack`, so it must not hold them.
        filling = [_OffloadedLayer(device, self.latest)]

        def pack(x: Tensor) -> _Packed:
            is_weight = isinstance(viewed(x), nn.Parameter) or x.dtype == torch.uint8
            is_large = x.device == device and x.numel() * x.itemsize >= _LEAST_BYTES
            return filling[0].add(x.detach()) if is_large and not is_weight else x.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            yield
        self.let_go()
        self.latest = filling.pop()

    def let_go(self) -> None:
        if self.latest is not None:
            self.latest.let_go()


def _unpack(packed: _Packed) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].take(packed[1])
