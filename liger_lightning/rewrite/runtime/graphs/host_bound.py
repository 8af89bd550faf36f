"""This module sees whether the device waits for the host, without making the host wait."""

from time import perf_counter
from typing import NamedTuple

from torch import Tensor, nn
from torch.cuda import current_stream

from ...._compat.tensors import after_this_backward
from ...core.calls import Result, first_of
from ..backbone_call import BackboneCall
from .trial import Trial

# A single slow step may be a compilation or a garbage collection.
_IN_A_ROW = 3


class SlowStep(NamedTuple):
    """It is a step in which the device waited. `host_ms` is the host's time for the passes that count."""

    tokens: int
    host_ms: float
    counts_backward: bool = True


def _is_mostly_frozen(layer: nn.Module) -> bool:
    return sum(x.numel() * (-1 if x.requires_grad else 1) for x in layer.parameters()) > 0


class HostBoundDetector:
    """The host is the limit if, in both passes, the device has reached the final layer when the host ends it.

    Where the weights train, the forward pass alone would mislead: it gives the device half as much to do as
    the backward pass, and a replay holds gradients in its pool. Where they are frozen, it is enough.
    A device that has only just kept up looks the same, so a `Trial` of the first replays has the last word.
    """

    def __init__(self) -> None:
        self.limit = 0  # Batches of up to so many tokens are worth replaying.
        self.slow: list[SlowStep] = []
        self.steps = 0
        self.trial: Trial | None = None
        # Lost trials have measured this, with the backward pass and without it.
        self.replay_ms_per_token = {True: 0.0, False: 0.0}

    @property
    def is_settled(self) -> bool:
        return self.steps >= _IN_A_ROW

    def run(self, call: BackboneCall) -> Result:
        """Runs the layers eagerly. The step is observed when its first backward pass ends."""
        stream, tokens, last = current_stream(call.device), call.tokens, len(call.levels) - 1
        is_hooked = waited = is_frozen = is_counted = False
        forward_seconds, began = 0.0, perf_counter()

        def at_the_last_layer(_: Tensor) -> None:
            nonlocal began
            began = perf_counter()

        def at_the_first_layer(_: Tensor) -> None:
            nonlocal is_counted
            if is_counted:
                return
            reached, is_counted = stream.record_event(), True
            after_this_backward(lambda: end(waited and (is_frozen or reached.query())))

        def end(is_slow: bool) -> None:
            seconds = forward_seconds if is_frozen else forward_seconds + perf_counter() - began
            self.observe(SlowStep(tokens, seconds * 1e3, not is_frozen) if is_slow else None)

        def call_layer(number: int, /, *args: object, **kwargs: object) -> Result:
            nonlocal is_hooked, waited, is_frozen, began, forward_seconds
            began = began if number else perf_counter()
            reached = stream.record_event() if number == last else None
            result = call.call_layer(number, *args, **kwargs)
            if reached is not None and reached.query():
                waited, forward_seconds = True, perf_counter() - began
                is_frozen = _is_mostly_frozen(call.layers[number])
                if (y := first_of(result)).requires_grad:
                    y.register_hook(at_the_last_layer)
            if not is_hooked and (y := first_of(result)).requires_grad:
                y.register_hook(at_the_first_layer)
                is_hooked = True
            return result

        return call.run(call_layer)

    def observe(self, step: SlowStep | None) -> None:
        """Takes note of an eager step, which is None if the device did not wait."""
        self.steps += 1
        if step is None or step.host_ms <= self.replay_ms_per_token[step.counts_backward] * step.tokens:
            self.slow = []
            return
        self.slow = [*self.slow[1 - _IN_A_ROW :], step]
        if len(self.slow) == _IN_A_ROW:
            if not self.limit:  # Noise only ever lengthens a step.
                fastest = min(self.slow, key=lambda x: x.host_ms)
                self.trial = Trial(fastest.host_ms, fastest.counts_backward)
            self.limit = max(self.limit, 2 * max(x.tokens for x in self.slow))

    def has_lost_its_trial(self) -> bool:
        """Ends a trial that is decided. After a loss, a step is slow only if a replay would beat it."""
        if (trial := self.trial) is None or (is_won := trial.is_won()) is None:
            return False
        self.trial = None
        if not is_won:
            self.limit, self.slow = 0, []
            self.replay_ms_per_token[trial.counts_backward] = trial.ms_per_token
        return not is_won
