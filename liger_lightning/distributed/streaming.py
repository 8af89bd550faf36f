"""Keeps layers' frozen weights in pinned host memory, and copies them to the card ahead of each use.

Outside its layer's turn, a weight is an ordinary tensor on the host. During the turn, its `data` is a view of
a buffer on the card. Autograd keeps such views, so a buffer is freed by shrinking its storage to nothing, and
grows again for the backward pass. A view that is read out of turn thus never shows another layer's weights.

No turn outlasts a pass, so a change between passes is made on the host, and the next fetch sees its version.
"""

import mmap
import weakref
from collections.abc import Collection, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from .._compat.modules import is_streamed, mark_streamed, parameters_of
from .._compat.tensors import after_this_backward, is_in_backward, version_of
from .._compat.training import hide_from_ddp, viewed
from .layers import largest_list, units

BUFFERS_ON_CARD = 2  # One is read while the next arrives.
_ALIGNMENT = 512  # This is that of torch's own allocations.


def streamable(root: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """Returns the layers that have frozen matrices and share no weight, with those matrices."""
    own = set(units(root))
    frozen = {layer: _frozen_matrices(layer) for layer in largest_list(root) if layer in own}
    return {layer: weights for layer, weights in frozen.items() if weights}


def leave_out_of_ddp(root: nn.Module) -> None:
    """Prepares the module that DDP will wrap, which would refuse weights on two kinds of device."""
    if streamed := {x for layer in filter(is_streamed, root.modules()) for x in _frozen_matrices(layer)}:
        hide_from_ddp(
            root, [name for name, x in root.named_parameters(remove_duplicate=False) if x in streamed]
        )


def _frozen_matrices(layer: nn.Module) -> list[nn.Parameter]:
    return [x for x in layer.parameters() if x.ndim > 1 and x.numel() and not x.requires_grad]


def _own_scales(weight: Tensor) -> Iterator[Tensor]:
    """Yields the tensors of a 4-bit weight's scales. Each is first made its own, since tables are shared."""
    state = getattr(weight, "quant_state", None)
    while state is not None:
        for name, value in list(vars(state).items()):
            if isinstance(value, Tensor):
                setattr(state, name, own := value.detach())
                yield own
        state = state.state2


@cache
def _copies(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _unpin(host: Tensor, device: torch.device) -> None:
    _copies(device).synchronize()
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


class _HostWeights:
    """Holds one layer's frozen matrices and their scales in one run of bytes."""

    def __init__(self, layer: nn.Module, device: torch.device) -> None:
        self._weights = weights = _frozen_matrices(layer)
        self._tensors: list[Tensor] = [*weights, *(x for weight in weights for x in _own_scales(weight))]
        own, tables = set(weights), map(parameters_of, layer.modules())
        self._homes = [(table, name, x) for table in tables for name, x in table.items() if x in own]
        *starts, size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in self._tensors), initial=0)
        # torch would round a pinned allocation up to a power of two, so whole pages are pinned in place.
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._host = torch.frombuffer(pages, dtype=torch.uint8).zero_()  # Many threads touch them sooner.
        if device.type == "cuda":
            if hasattr(mmap, "MADV_DONTFORK"):  # A fork would copy every pinned page.
                pages.madvise(mmap.MADV_DONTFORK)
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), size, 0))
            weakref.finalize(self, _unpin, self._host, device).atexit = False
        self._buffer = torch.empty(size, dtype=torch.uint8, device=device)
        self._on_host, self._on_card = list[Tensor](), list[Tensor]()
        for x, start in zip(self._tensors, starts, strict=True):
            # Each has a storage of its own, so that saving one saves no other.
            values = torch.frombuffer(pages, dtype=x.dtype, count=x.numel(), offset=start)
            self._on_host.append(values.view(x.shape).copy_(x.data))
            self._on_card.append(self._buffer[start : start + x.nbytes].view(x.dtype).view(x.shape))
        self._arrived: torch.cuda.Event | None = None
        self.is_stale = True  # The buffer must be filled before its next use.
        self._versions = 0
        self.free()
        self.end_turn()

    def fetch(self) -> None:
        """Starts the copy to the card, unless the buffer has the weights or is about to."""
        if (versions := self._sum_versions()) == self._versions and not self.is_stale:
            return
        buffer, self.is_stale, self._versions = self._buffer, False, versions
        if not (storage := buffer.untyped_storage()).nbytes():
            storage.resize_(len(buffer))
        if not buffer.is_cuda:
            buffer.copy_(self._host)
            return
        # The memory is the computing stream's, whose queued work may still read what lay there before.
        copies = _copies(buffer.device)
        copies.wait_stream(torch.cuda.current_stream(buffer.device))
        with torch.cuda.stream(copies):
            buffer.copy_(self._host, non_blocking=True)
        self._arrived = copies.record_event()

    def _sum_versions(self) -> int:
        return sum(map(version_of, self._weights))

    def _wait(self) -> None:
        if self._arrived is not None:
            torch.cuda.current_stream(self._buffer.device).wait_event(self._arrived)
            self._arrived = None

    def begin_turn(self) -> None:
        self._wait()
        self._point_at(self._on_card)

    def end_turn(self) -> None:
        self._point_at(self._on_host)
        # On a CPU, peft's DoRA leaves a new parameter in a 4-bit layer, which is a view of the buffer.
        for table, name, weight in self._homes:
            table[name] = weight
        self._versions = self._sum_versions()  # peft's `target_parameters` raises them in each turn.

    def _point_at(self, places: list[Tensor]) -> None:
        for x, place in zip(self._tensors, places, strict=True):
            x.data = place

    def free(self) -> None:
        self._wait()  # A copy that is under way would write into the memory's next use.
        self._buffer.untyped_storage().resize_(0)
        self.is_stale = True


class WeightStream:
    """Gives each layer its turn as the forward or the backward pass reaches it.

    Args:
        layers: All of the model's layers, in the order in which they run.
        streamed: Those that are to wait on the host. Each is moved there before the next is asked for.
    """

    def __init__(
        self, layers: Collection[nn.Module], streamed: Iterable[nn.Module], device: torch.device
    ) -> None:
        found = {layer: _HostWeights(layer, device) for layer in streamed}
        self._weights = [found.get(layer) for layer in layers]
        self._on_card: list[_HostWeights] = []
        self._turn: int | None = None
        for number, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._before_forward, number), prepend=True)
            layer.register_forward_hook(partial(self._after_forward, number), with_kwargs=True)
            if layer in found:
                mark_streamed(layer)
        self._fetch(self._weights)

    def to_host(self) -> None:
        """Lets the caller read and write every weight on the host, until a layer next runs."""
        self._end_turn()
        for weights in self._on_card:
            weights.is_stale = True

    def _before_forward(self, number: int, *_: object) -> None:
        if number != self._turn:  # A checkpoint runs a layer again within its turn of the backward pass.
            self._begin_turn(number, 1)

    def _after_forward(
        self, number: int, layer: nn.Module, args: tuple, kwargs: dict[str, object], output: object
    ) -> None:
        """Autograd runs the newest nodes first, so a layer's backward pass begins at one of its outputs."""
        given = {id(viewed(x)) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
        for y in output if isinstance(output, tuple | list) else (output,):
            # A view would lose its hook if the model changed it in place.
            if isinstance(y, Tensor) and (base := viewed(y)).requires_grad and id(base) not in given:
                base.register_hook(partial(self._before_backward, number))
        if number == len(self._weights) - 1 and not is_in_backward():
            self._end_turn()

    def _before_backward(self, number: int, _: Tensor) -> None:
        self._begin_turn(number, -1)
        after_this_backward(self._end_turn)

    def _begin_turn(self, number: int, direction: int) -> None:
        self._end_turn()
        self._fetch(self._weights[number::direction])
        if weights := self._weights[number]:
            weights.begin_turn()
        self._turn = number

    def _end_turn(self) -> None:
        if self._turn is not None and (weights := self._weights[self._turn]):
            weights.end_turn()
        self._turn = None

    def _fetch(self, ahead: list[_HostWeights | None]) -> None:
        """Fetches the first of these. Others stay while there is room, for when the pass turns round."""
        wanted = list(filter(None, ahead))[:BUFFERS_ON_CARD]
        held = [*wanted, *(x for x in self._on_card if x not in wanted)]
        for weights in held[BUFFERS_ON_CARD:]:
            weights.free()
        self._on_card = held[:BUFFERS_ON_CARD]
        for weights in wanted:
            weights.fetch()
