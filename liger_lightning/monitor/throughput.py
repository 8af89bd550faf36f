"""Measures step time, rates, FLOPs utilisation, the imbalance of ranks and time left."""

from collections import deque
from typing import NamedTuple

import torch

from .arguments import require_count, require_flag, require_positive
from .cards import peak_flops
from .flops import flop_costs
from .instrument import FitInfo, Instrument, StepRecord
from .models import trained_model

_SECONDS_IN = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400}
# A step's table has these counts of all its rows, and of the part of them that shared prefixes spared.
_COUNTED, SPARED = ("real", "pairs", "window_pairs"), ("spared", "spared_pairs", "spared_window_pairs")


class _Work(NamedTuple):
    seconds: float
    batches: float
    samples: float
    real: float
    padding: float
    supervised: float
    computed: float
    flops: float
    heaviest_rank: float  # In FLOPs, or else in computed tokens.
    mean_rank: float


class Throughput(Instrument):
    """This is the logic of `ThroughputMonitor`."""

    def __init__(
        self, window_size: int, gpu_flops_available: float | None, time_unit: str, flat_names: bool
    ) -> None:
        require_count("window_size", window_size, least=1)
        if gpu_flops_available is not None:
            meaning = "one card's peak in FLOP/s, such as 989e12, or left out to look the card up"
            require_positive("gpu_flops_available", gpu_flops_available, meaning)
        if not isinstance(time_unit, str) or time_unit not in _SECONDS_IN:
            raise ValueError(f"time_unit must be one of {', '.join(_SECONDS_IN)}, not {time_unit!r}")
        require_flag("flat_names", flat_names)
        # The steady totals leave out the first step of each fit, which compiles kernels and fills caches.
        super().__init__(
            real=0,
            padding=0,
            supervised=0,
            train_seconds=0,
            evaluation_seconds=0,
            steady_steps=0,
            steady_seconds=0,
            steady_tokens=0,
        )
        self._window: deque[_Work] = deque(maxlen=window_size)
        self._peak_override, self._unit, self._flat_names = gpu_flops_available, time_unit, flat_names

    def start(self, fit: FitInfo) -> None:
        super().start(fit)
        self.costs = flop_costs(trained_model(fit.model))
        self._peak = self._peak_override
        if self._peak is None and fit.device.type == "cuda":
            self._peak = peak_flops(torch.cuda.get_device_name(fit.device))
        self._window.clear()
        self._warming_up = True

    def read(self, step: StepRecord) -> dict[str, float]:
        work = self._work(step)
        totals = self.totals
        for name in ("real", "padding", "supervised"):
            totals[name] += getattr(work, name)
        totals["train_seconds"] += work.seconds
        totals["evaluation_seconds"] += step.evaluation_seconds
        if not self._warming_up:
            self._window.append(work)
            totals["steady_steps"] += 1
            totals["steady_seconds"] += work.seconds
            totals["steady_tokens"] += work.real
        self._warming_up = False

        recent = _Work(*map(sum, zip(*self._window, strict=True))) if self._window else work
        metrics = {"time/data_wait": max(step.table["waited"])}
        metrics |= self._rates(recent, step) | self._times(work, step)
        if len(step.table["real"]) > 1 and recent.mean_rank:
            metrics["throughput/imbalance"] = recent.heaviest_rank / recent.mean_rank
        if totals["real"] + totals["padding"]:
            metrics |= self._tokens(work, step)
        rate = "tokens" if "throughput/tokens_per_sec" in metrics else "samples"
        self.progress_bar = {f"{rate}/s": round(metrics.get(f"throughput/{rate}_per_sec", 0), 1)}
        if self._flat_names:
            metrics.pop("throughput/tokens_per_sec", None)
        return metrics

    def _work(self, step: StepRecord) -> _Work:
        def total(name: str) -> float:
            return sum(step.table[name]) / self.fit.ranks_per_batch

        real = total("real")
        # A model may be run on more than its batch holds, so no count may fall below zero.
        done = [
            [max(whole - part, 0) for whole, part in zip(step.table[name], step.table[spared], strict=True)]
            for name, spared in zip(_COUNTED, SPARED, strict=True)
        ]
        by_rank = list(map(self.costs.total, *done)) if self.costs else done[0]
        flops, computed = (
            sum(x) / self.fit.ranks_per_batch for x in (by_rank if self.costs else [], done[0])
        )
        counts = total("samples"), real, total("slots") - real, total("supervised"), computed
        return _Work(step.seconds, 1, *counts, flops, max(by_rank), sum(by_rank) / len(by_rank))

    def _rates(self, work: _Work, step: StepRecord) -> dict[str, float]:
        if work.seconds <= 0:
            return {}
        devices = len(step.table["real"])
        amounts = {"batches": work.batches, "samples": work.samples}
        rates = {}
        if work.real + work.padding:
            amounts["tokens"] = work.real
            rates["throughput/padding_tokens_per_sec"] = work.padding / work.seconds
            rates["throughput/computed_tokens_per_sec"] = work.computed / work.seconds
        if any(step.table["labelled_batches"]):
            rates["throughput/supervised_tokens_per_sec"] = work.supervised / work.seconds
        if work.flops:
            amounts["flops"] = work.flops
            if self._peak:
                rates["throughput/device/mfu"] = work.flops / work.seconds / devices / self._peak
                rates["throughput/device/peak_flops_per_sec"] = self._peak
        for name, amount in amounts.items():
            rates[f"throughput/{name}_per_sec"] = amount / work.seconds
            rates[f"throughput/device/{name}_per_sec"] = amount / work.seconds / devices
        return rates

    def _times(self, work: _Work, step: StepRecord) -> dict[str, float]:
        totals, unit = self.totals, _SECONDS_IN[self._unit]
        trained, evaluated = totals["train_seconds"], totals["evaluation_seconds"]
        average = (
            totals["steady_seconds"] / totals["steady_steps"] if totals["steady_steps"] else work.seconds
        )
        times = {"time/train": trained / unit, "time/val": evaluated / unit}
        times["time/total"] = (trained + evaluated) / unit
        if self._flat_names:
            times |= {"step_time_sec": work.seconds, "avg_step_time_sec": average}
        else:
            times |= {"time/step": work.seconds, "time/step_average": average}
        if step.planned is not None:
            left = max(step.planned - step.number, 0) * average
            if self._flat_names:
                times |= {"time_to_completion_sec": left, "estimated_total_time_sec": trained + left}
            else:
                times |= {
                    "time/remaining_estimate": left / unit,
                    "time/total_estimate": (trained + left) / unit,
                }
        return times

    def _tokens(self, work: _Work, step: StepRecord) -> dict[str, float]:
        totals = self.totals
        tokens = {"num_input_tokens_seen" if self._flat_names else "tokens/real": totals["real"]}
        tokens["tokens/padding"] = totals["padding"]
        if any(step.table["labelled_batches"]):
            tokens["tokens/supervised"] = totals["supervised"]
        if self._flat_names and work.seconds > 0:
            rate = tokens["step_tokens_per_second"] = work.real / work.seconds
            steady = totals["steady_seconds"]
            tokens["avg_tokens_per_second"] = totals["steady_tokens"] / steady if steady else rate
        return tokens
