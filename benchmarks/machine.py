"""The device under measurement: its name, clocks and kernels. Call these in workers only."""

import collections
import contextlib
import importlib.metadata
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

GIB = 2**30


def device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def describe() -> dict[str, Any]:
    versions = {}
    for name in ("torch", "triton", "transformers", "liger-kernel", "unsloth"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    return {
        "name": card.name if card else "CPU",
        "gib": card.total_memory / GIB if card else None,
        "cores": os.cpu_count() or 1,
        "versions": versions,
    }


def caption(machine: dict[str, Any]) -> str:
    return f"{machine['name']}, " + ", ".join(
        f"{name} {version}" for name, version in machine["versions"].items()
    )


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def empty_cache() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def reset_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def idle_in_pools() -> int:
    """Bytes that CUDA graphs hold, and that torch does not count as allocated."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_available() else []
    return sum(x["total_size"] - x["allocated_size"] for x in segments if any(x["segment_pool_id"]))


def peak_gib(more: int = 0) -> float | None:
    if not torch.cuda.is_available():
        return None
    # `max_memory_allocated` takes several times as long, and a recipe's timed steps call this.
    return (torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["peak"] + more) / GIB


def watch_captures() -> list[float]:
    """Returns a list that gains the seconds of each CUDA graph's capture, whichever library makes it."""
    graph, seconds, began = torch.cuda.CUDAGraph, [], []
    begin, end = graph.capture_begin, graph.capture_end

    def capture_begin(*args: Any, **kwargs: Any) -> None:
        began.append(time.perf_counter())
        begin(*args, **kwargs)

    def capture_end(self: torch.cuda.CUDAGraph) -> None:
        end(self)
        seconds.append(time.perf_counter() - began.pop())

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
    return seconds


class Laps:
    """The time between marks as the device sees it, without making the host wait at each."""

    def __init__(self) -> None:
        self._marks: list[Any] = []
        self._on_gpu = torch.cuda.is_available()

    def mark(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    def milliseconds(self) -> list[float]:
        synchronize()
        pairs = itertools.pairwise(self._marks)
        return [a.elapsed_time(b) if self._on_gpu else (b - a) * 1e3 for a, b in pairs]


def kernel_times(work: Callable[[], object]) -> list[tuple[str, float, int]]:
    """Each kernel's name, total milliseconds and launches, longest first. On a CPU, each operator's."""
    kind = "CUDA" if torch.cuda.is_available() else "CPU"
    synchronize()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        work()
        synchronize()
    times = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type.name == kind and not event.is_user_annotation:
            times[event.name].append(
                event.time_range.elapsed_us() if kind == "CUDA" else event.self_cpu_time_total
            )
    if not times:
        raise RuntimeError("The profiler recorded no kernel. Check that CUPTI works on this machine.")
    return sorted(((name, sum(us) / 1e3, len(us)) for name, us in times.items()), key=lambda row: -row[1])
