"""Holds the three callbacks' arguments and state for every trainer. Each adapter adds the hooks."""

from collections.abc import Callable, Iterable

from .guard import Finding, Guard
from .instrument import Instrument
from .memory import Memory
from .observer import Observer
from .throughput import Throughput


class Monitor:
    """The first monitor in a trainer's list runs the observer for all; the others' hooks idle."""

    _instrument: Instrument
    _observer: Observer | None = None
    _ranks_per_batch = 1  # A recipe raises it where ranks share rows, of which the trainer knows nothing.
    _reword: Callable[[str], str] = str  # A recipe sets it, to have its own keys in what is printed.

    def state_dict(self) -> dict[str, float]:
        return self._instrument.state_dict()

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        self._instrument.load_state_dict(state_dict)

    def _instruments_to_run(self, callbacks: Iterable[object]) -> list[Instrument]:
        self._stop(finished=False)
        monitors = [callback for callback in callbacks if isinstance(callback, Monitor)]
        return [monitor._instrument for monitor in monitors] if monitors[0] is self else []

    def _stop(self, finished: bool) -> None:
        observer, self._observer = self._observer, None
        if observer:
            observer.stop(finished)


class ThroughputBase(Monitor):
    def __init__(
        self,
        *,
        window_size: int = 10,
        gpu_flops_available: float | None = None,
        time_unit: str = "hours",
        flat_names: bool = False,
    ) -> None:
        """Sets how rates are measured and named.

        Args:
            window_size: How many of the latest steps the rates cover.
            gpu_flops_available: One card's peak in FLOP/s. By default the card is looked up by name.
            time_unit: "seconds", "minutes", "hours" or "days", for time spent and time left.
            flat_names: Log the names of Liger-Kernel's examples, such as `step_time_sec`.
        """
        self._instrument = Throughput(window_size, gpu_flops_available, time_unit, flat_names)


class MemoryBase(Monitor):
    def __init__(self, *, flat_names: bool = False) -> None:
        """Sets how the figures are named.

        Args:
            flat_names: Log the names of Liger-Kernel's examples, such as `step_peak_memory_allocated_MB`.
        """
        self._instrument = Memory(flat_names)


class GuardBase(Monitor):
    _instrument: Guard

    def __init__(
        self,
        *,
        max_skipped_steps: int = 0,
        stall_timeout: float | None = 300.0,
        pretrained: bool | None = None,
    ) -> None:
        """Sets what the guard tolerates and looks for.

        Args:
            max_skipped_steps: How many non-finite steps of the whole run to skip before raising.
            stall_timeout: Seconds without a step before each rank prints its stack. None turns that off.
            pretrained: Whether the first loss should beat chance. By default, whether the model's config
                came from a folder or the Hub.
        """
        self._instrument = Guard(max_skipped_steps, stall_timeout, pretrained)

    @property
    def findings(self) -> list[Finding]:
        """Returns each warning and fault so far, as a dict of `step`, `kind` and `message`."""
        return self._instrument.findings
