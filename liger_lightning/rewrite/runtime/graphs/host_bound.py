"""This module sees whether the device waits for the host, without making the host wait."""

from torch import Tensor, nn
from torch.cuda import current_stream

from ...._compat.tensors import after_this_backward
from ...core.calls import Result, first_of
from ..backbone_call import BackboneCall

# A single slow step may be a compilation or a garbage collection.
_IN_A_ROW = 3


def _is_mostly_frozen(layer: nn.Module) -> bool:
    return sum(x.numel() * (-1 if x.requires_grad else 1) for x in layer.parameters()) > 0


class HostBoundDetector:
    """The host is the limit if, in both passes, the device has reached the final layer when the host ends it.

    Where the weights train, the forward pass alone would mislead: it gives the device half as much to do as
    the backward pass, and a replay holds gradients in its pool. Where they are frozen, it is enough.
    """

    def __init__(self) -> None:
        self.limit = 0  # Batches of up to so many tokens are worth replaying.
        self.slow: list[int] = []
        self.steps = 0

    @property
    def is_settled(self) -> bool:
        return self.steps >= _IN_A_ROW

    def run(self, call: BackboneCall) -> Result:
        """Runs the layers eagerly. The step is observed when its backward pass ends."""
        stream, tokens = current_stream(call.device), call.tokens
        is_hooked = waited = is_proven = False

        def in_backward(_: Tensor) -> None:
            reached = stream.record_event()
            after_this_backward(lambda: self.observe(tokens, is_proven or (waited and reached.query())))

        def call_layer(number: int, /, *args: object, **kwargs: object) -> Result:
            nonlocal is_hooked, waited, is_proven
            reached = stream.record_event() if number == len(call.levels) - 1 else None
            result = call.call_layer(number, *args, **kwargs)
            waited = reached is not None and reached.query()
            is_proven = waited and _is_mostly_frozen(call.layers[number])
            if not is_hooked and (y := first_of(result)).requires_grad:
                y.register_hook(in_backward)
                is_hooked = True
            return result

        return call.run(call_layer)

    def observe(self, tokens: int, device_waits: bool) -> None:
        self.steps += 1
        self.slow = [*self.slow[1 - _IN_A_ROW :], tokens] if device_waits else []
        if len(self.slow) == _IN_A_ROW:
            self.limit = max(self.limit, 2 * max(self.slow))
