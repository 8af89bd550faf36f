"""One rank of several on one card. The others are imagined, and so is the link to them.

The rank does all of its own work: casts, copies, hooks and kernels. Each collective copies local data, and
then holds its stream for as long as a ring would. That leaves out NCCL's use of the SMs, and waits for slower
ranks.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from . import machine

# A ring's bytes a second, and those of the local copies that stand for its data.
RATE, _COPY_RATE = 350e9, 2.5e12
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

    def travel(self, size: float, copied: int = 0, group: dist.ProcessGroup | None = None) -> None:
        """Holds the stream while the other ranks' parts of `size` bytes pass."""
        ranks = self.ranks if group is None else group.size()
        sent = size * (ranks - 1) / ranks
        self.bytes_sent += sent
        seconds = sent / RATE - copied / _COPY_RATE
        if self._cycles_a_second and seconds > 0:
            torch.cuda._sleep(int(seconds * self._cycles_a_second))

    def _gather(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup | None = None, **_: object
    ) -> None:
        # A copy that broadcasts goes an element at a time, so wide elements are faster.
        wide = torch.complex128 if input_tensor.nbytes % 16 == 0 else input_tensor.dtype
        own = input_tensor.view(-1).view(wide)
        parts = output_tensor.view(-1).view(wide).view(-1, len(own))
        (parts[1:] if parts.data_ptr() == own.data_ptr() else parts).copy_(own)
        self.travel(output_tensor.nbytes, output_tensor.nbytes, group)

    def _scatter(
        self, output: Tensor, input: Tensor, group: dist.ProcessGroup | None = None, **_: object
    ) -> None:
        output.view(-1).copy_(input.view(-1)[: output.numel()])
        self.travel(input.nbytes, output.nbytes, group)

    def _exchange(
        self, output: Tensor, input: Tensor, *_: object, group: dist.ProcessGroup | None = None, **__: object
    ) -> None:
        for part in output.view(-1).split(input.numel()):
            part.copy_(input.view(-1)[: len(part)])
        self.travel(input.nbytes, output.nbytes, group)


def _cycles_a_second() -> float:
    """Returns the fastest clock that the card shows now. Under load it is slower, and so is the link."""
    laps = machine.Laps()
    laps.mark()
    for _ in range(3):
        torch.cuda._sleep(_CALIBRATION_CYCLES)
        laps.mark()
    return _CALIBRATION_CYCLES / min(laps.milliseconds()) * 1e3
