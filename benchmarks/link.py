"""One rank of several on one card. The others are imagined, and so is the link to them.

The rank does all of its own work: casts, copies, hooks and kernels. Each collective copies local data, and
then holds its stream for as long as a ring would. That leaves out NCCL's use of the SMs, its latency for each
tensor, and waits for slower ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from . import machine

# A ring's bytes a second, and those of the local copies that stand for its data. A gather's copy hardly
# reads, and is taken to write at an H200's peak.
RATE, _COPY_RATE, _FILL_RATE = 350e9, 2.5e12, 4.8e12
_CALIBRATION_CYCLES = 20_000_000


class Link:
    """It replaces `torch.distributed`'s collectives. `bytes_sent` counts this rank's traffic."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.bytes_sent = ranks, 0.0
        self._cycles_a_second = _cycles_a_second() if torch.cuda.is_available() else 0.0
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        # torch has renamed the first two.
        vars(dist).update(dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), self._gather))
        vars(dist).update(dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), self._scatter))
        vars(dist).update(all_to_all_single=self._exchange)
        for name in ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"):
            setattr(dist.ProcessGroup, name, lambda group, *args: self._gather_each(args[0], args[1], group))
        for name in ("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"):
            setattr(dist.ProcessGroup, name, lambda group, *args: self._scatter_each(args[0], args[1], group))

    def travel(self, size: float, spent: float = 0, group: dist.ProcessGroup | None = None) -> None:
        """Holds the stream while the other ranks' parts of `size` bytes pass, less the seconds `spent`."""
        ranks = self.ranks if group is None else group.size()
        sent = size * (ranks - 1) / ranks
        self.bytes_sent += sent
        seconds = sent / RATE - spent
        if self._cycles_a_second and seconds > 0:
            torch.cuda._sleep(int(seconds * self._cycles_a_second))

    def _gather(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup | None = None, **_: object
    ) -> None:
        self._gather_each([output_tensor], [input_tensor], group)

    def _gather_each(
        self, outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup | None
    ) -> None:
        _repeat(outputs, inputs, self.ranks if group is None else group.size())
        self.travel(_bytes(outputs), _bytes(outputs) / _FILL_RATE, group)

    def _scatter(
        self, output: Tensor, input: Tensor, group: dist.ProcessGroup | None = None, **_: object
    ) -> None:
        self._scatter_each([output], [input], group)

    def _scatter_each(
        self, outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup | None
    ) -> None:
        _repeat(outputs, inputs, 1)
        self.travel(_bytes(inputs), _bytes(outputs) / _COPY_RATE, group)

    def _exchange(
        self, output: Tensor, input: Tensor, *_: object, group: dist.ProcessGroup | None = None, **__: object
    ) -> None:
        for part in output.view(-1).split(input.numel()):
            part.copy_(input.view(-1)[: len(part)])
        self.travel(input.nbytes, output.nbytes / _COPY_RATE, group)


def _bytes(tensors: list[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _repeat(outputs: list[Tensor], inputs: list[Tensor], times: int) -> None:
    if outputs[0].is_cuda:
        from .repeats import repeat  # It needs Triton.

        repeat(outputs, inputs, times)
        return
    for output, own in zip(outputs, inputs, strict=True):
        output.view(times, -1).copy_(own.view(-1)[: output.numel() // times].clone())


def _cycles_a_second() -> float:
    """Returns the fastest clock that the card shows now. Under load it is slower, and so is the link."""
    laps = machine.Laps()
    laps.mark()
    for _ in range(3):
        torch.cuda._sleep(_CALIBRATION_CYCLES)
        laps.mark()
    return _CALIBRATION_CYCLES / min(laps.milliseconds()) * 1e3
