"""This module times the first replays on the device, to see whether they gain anything."""

from collections.abc import Callable

from torch import Tensor
from torch.cuda import Event, current_stream

from ...._compat.tensors import after_this_backward
from ..backbone_call import BackboneCall

# Batches differ in size, and a graph's first launch is slow, so one replay proves nothing.
_REPLAYS = 8


class Trial:
    """It is won by a replay that takes the device less time than the host took to launch an eager step.

    The host's time hardly depends on the batch's size, so steps of any size can be compared.
    """

    def __init__(self, host_ms: float, counts_backward: bool) -> None:
        self.host_ms, self.counts_backward = host_ms, counts_backward
        self.pending: list[tuple[int, list[tuple[Event, Event]]]] = []  # Each has its tokens and its passes.
        self.timed: list[tuple[int, float]] = []  # Each has its tokens and its milliseconds.

    def run(self, call: BackboneCall, replay: Callable[[], Tensor]) -> Tensor:
        """Runs a replay's forward pass. The replay counts once its first backward pass has ended."""
        stream, tokens, is_counted = current_stream(call.device), call.tokens, False

        def mark() -> Event:
            return stream.record_event(Event(enable_timing=True))

        def in_backward(_: Tensor) -> None:
            nonlocal is_counted
            if is_counted:
                return
            began, is_counted = mark(), True
            after_this_backward(lambda: self.pending.append((tokens, [forward, (began, mark())])))

        began, y = mark(), replay()
        forward = began, mark()
        if y.requires_grad:
            y.register_hook(in_backward)
        return y

    def is_won(self) -> bool | None:
        """Returns None while it is too early to say. It does not wait for the device."""
        while self.pending and self.pending[0][1][-1][-1].query():
            tokens, passes = self.pending.pop(0)
            counted = passes if self.counts_backward else passes[:1]
            self.timed.append((tokens, sum(start.elapsed_time(end) for start, end in counted)))
        if any(ms < self.host_ms for _, ms in self.timed):
            return True
        return None if len(self.timed) < _REPLAYS else False

    @property
    def ms_per_token(self) -> float:
        """Returns the least time over the fewest tokens, so that no stall rules out later trials."""
        return min(ms for _, ms in self.timed) / min(tokens for tokens, _ in self.timed)
