"""Measures how much memory a step takes, and what takes it."""

import sys
from collections.abc import Iterable

import psutil
import torch
from torch import Tensor

from . import exchange
from .arguments import require_flag
from .instrument import FitInfo, Instrument, StepRecord
from .models import gradient_of, local_values
from .out_of_memory import explanation
from .tokens import named_tensors

_ALLOCATOR_POOLS = {
    "allocated": "allocated_bytes",
    "active": "active_bytes",
    "inactive": "inactive_split_bytes",
    "reserved": "reserved_bytes",
}
_FLAT_NAMES = {
    "step_peak_allocated": "step_peak_memory_allocated_MB",
    "peak_allocated": "total_peak_memory_allocated_MB",
    "step_peak_reserved": "step_peak_memory_reserved_MB",
    "peak_reserved": "total_peak_memory_reserved_MB",
}


class Memory(Instrument):
    """This is the logic of `MemoryMonitor`."""

    def __init__(self, flat_names: bool) -> None:
        require_flag("flat_names", flat_names)
        super().__init__(**{f"peak_{pool}": 0 for pool in (*_ALLOCATOR_POOLS, "resident")})
        self._flat_names = flat_names

    def start(self, fit: FitInfo) -> None:
        super().start(fit)
        self._on_gpu = fit.device.type == "cuda"
        self._sizes = [(parameter, self._bytes([parameter])) for parameter in fit.model.parameters()]
        self._weights = sum(size for _, size in self._sizes) + self._bytes(fit.model.buffers())
        self._gradients = self._activations = self._optimizer_bytes = self._optimizer_entries = 0
        self._other = self._earlier_retries = 0
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(fit.device)
            stats = self._allocator()
            self._earlier_retries = stats["alloc_retries"]
            # DDP's buckets, and whatever else the script keeps on the card.
            self._other = max(stats["current_allocated"] - self._held(), 0)

    def stop(self) -> None:
        super().stop()
        self._sizes = []

    def step_starts(self) -> None:
        self._activations = 0
        if self._on_gpu:
            self._allocator()  # An evaluation since the last step counts in the run's peak.
            torch.cuda.reset_peak_memory_stats(self.fit.device)

    def backward_starts(self) -> None:
        if self._on_gpu:
            saved = self._allocator()["current_allocated"] - self._held() - self._other
            self._activations = max(self._activations, saved)

    def gradients_ready(self) -> None:
        self._gradients = self._live_gradients()

    def columns(self) -> dict[str, float]:
        sizes = {"weights": self._weights, "gradients": self._gradients, "optimizer": self._optimizer_state()}
        if self._on_gpu:
            return {**sizes, **self._allocator(), "activations": self._activations}
        resident = psutil.Process().memory_info().rss
        self.totals["peak_resident"] = max(self.totals["peak_resident"], resident, _peak_resident())
        return {**sizes, "current_resident": resident, "peak_resident": self.totals["peak_resident"]}

    def read(self, step: StepRecord) -> dict[str, float]:
        # The other ranks sent their figures just before the update; this rank's are read after it.
        rank, by_rank = exchange.rank(), {}
        for name, own in self.columns().items():
            by_rank[name] = [*step.table.get(name, [own])]
            by_rank[name][rank] = own
        worst = {name: max(values) for name, values in by_rank.items()}
        # Only rank 0's state is saved, and it should hold the worst peak.
        self.totals |= {name: worst[name] for name in self.totals if name in worst}

        peaks = by_rank["step_peak_allocated" if self._on_gpu else "current_resident"]
        metrics: dict[str, float] = {"memory/worst_rank": peaks.index(max(peaks))}
        self.progress_bar = {
            "peak_GB": round(worst["peak_allocated" if self._on_gpu else "peak_resident"] / 1e9, 2)
        }
        for name, value in worst.items():
            if name == "alloc_retries":
                metrics["memory/alloc_retries"] = value
            elif self._flat_names and name in _FLAT_NAMES:
                metrics[_FLAT_NAMES[name]] = value / 2**20
            else:
                metrics[f"memory/{name}_mem"] = value / 1e9
        return metrics

    def explain(self, evaluating: bool) -> str:
        self._optimizer_entries = -1  # The error may have come half way through building the state.
        parts = {"weights": self._weights, "gradients": self._live_gradients()}
        parts["optimizer state"] = self._optimizer_state()
        if self._on_gpu:
            stats = self._allocator()
            used = stats["step_peak_allocated"]
            free, capacity = torch.cuda.mem_get_info(self.fit.device)
            parts["activations"] = max(used - sum(parts.values()) - self._other, 0)
            parts["in other tensors"] = self._other
            parts["reserved but unused"] = max(stats["current_reserved"] - used, 0)
            parts["outside PyTorch"] = max(capacity - free - stats["current_reserved"], 0)
        else:
            parts["activations and the rest"] = max(
                psutil.Process().memory_info().rss - sum(parts.values()), 0
            )
        return explanation(parts, self.fit, evaluating)

    def _allocator(self) -> dict[str, int]:
        """Reads the allocator's own counters, which waits for nothing, and keeps the run's peaks."""
        stats = torch.cuda.memory_stats_as_nested_dict(self.fit.device)
        values = {"alloc_retries": stats["num_alloc_retries"] - self._earlier_retries}
        for pool, key in _ALLOCATOR_POOLS.items():
            counters, peak = stats[key]["all"], f"peak_{pool}"
            values[f"current_{pool}"] = counters["current"]
            values[peak] = self.totals[peak] = max(self.totals[peak], counters["peak"])
            if pool in ("allocated", "reserved"):
                values[f"step_{peak}"] = counters["peak"]
        return values

    def _held(self) -> int:
        return self._weights + self._live_gradients() + self._optimizer_state()

    def _live_gradients(self) -> int:
        return sum(size for parameter, size in self._sizes if gradient_of(parameter) is not None)

    def _optimizer_state(self) -> int:
        optimizers = self.fit.optimizers()
        if (entries := sum(len(optimizer.state) for optimizer in optimizers)) != self._optimizer_entries:
            self._optimizer_entries = entries
            states = [state for optimizer in optimizers for state in optimizer.state.values()]
            self._optimizer_bytes = self._bytes(tensor for _, tensor in named_tensors(states))
        return self._optimizer_bytes

    def _bytes(self, tensors: Iterable[Tensor]) -> int:
        shards = (local_values(tensor) for tensor in tensors)
        return sum(t.numel() * t.element_size() for t in shards if t.device.type == self.fit.device.type)


def _peak_resident() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
