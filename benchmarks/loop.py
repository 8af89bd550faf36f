"""One contender on one workload, in a bare training loop. All of this runs in a worker."""

import gc
import importlib
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from . import checkouts, machine, preference, ranks, unsloth_peer
from .contenders import Contender
from .processes import Result
from .workloads import Batch, Workload, on_device

# This is what one optimizer step takes: a batch, or its micro-batches.
Step = Batch | list[Batch]


class Loop:
    def __init__(self, workload: Workload, contender: Contender, layers: int | None = None) -> None:
        self.device, self.autocasts, self.mode = machine.device(), workload.autocasts, contender.mode
        self.ranks = (
            ranks.Ranks(workload, f"{workload.name} {contender.name}") if workload.ranks > 1 else None
        )
        build = unsloth_peer.load if contender.family == "unsloth" else Workload.build
        self.model = build(workload, self.device, layers)
        # Counting them takes private names, which another checkout may lack.
        self.flops = None if contender.checkout else _flops(self.model, workload)
        rank = self.ranks.rank if self.ranks and not workload.shares_rows else 0
        self.micro_batches = workload.micro_batches
        self.warm_up, self.timed = (
            _steps(
                [on_device(contender.inputs(x, workload), self.device) for x in batches], self.micro_batches
            )
            for batches in workload.batches(workload.vocabulary(), rank)
        )
        machine.synchronize()
        self.began = time.perf_counter()
        self.report = contender.set_up(self.model, workload)
        self.set_up_seconds = self.seconds()
        if self.ranks:
            self.model = contender.shard(self.model, workload)
            machine.empty_cache()
        self.loss = preference.dpo_loss(contender.family) if workload.pairs else _own_loss
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.update = contender.optimizer(self.weights)

    def on_any_rank(self, flag: bool) -> bool:
        return self.ranks.any(flag) if self.ranks else flag

    def backward(self, batch: Step) -> Tensor:
        """Returns the loss, which for micro-batches is the mean of theirs."""
        if isinstance(batch, list):
            return torch.stack(list(map(self.backward, batch))).sum()
        if self.mode:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocasts):
            loss = self.loss(self.model, batch)
        if self.micro_batches > 1:
            loss = loss / self.micro_batches
        loss.backward()
        if self.ranks:
            self.ranks.after_backward(self.weights)
        return loss.detach()

    def step(self, batch: Step) -> tuple[Tensor, Tensor]:
        return self.backward(batch), self.update()

    def seconds(self) -> float:
        """Since the contender began to change the model."""
        machine.synchronize()
        return time.perf_counter() - self.began


def _steps(batches: list[Batch], count: int) -> list[Step]:
    if count == 1:
        return list(batches)
    return [batches[start : start + count] for start in range(0, len(batches), count)]


def _own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def use_cache(folder: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")


def rehearse(workload: Workload, contender: Contender, cache: Path) -> Result:
    """Fill `cache` with what the workload compiles, by running two of its layers."""
    use_cache(cache)
    torch.set_num_threads(1)  # The other cores are compiling.
    checkouts.import_package(contender.checkout)
    loop = Loop(workload, contender, layers=2)
    for batch in loop.warm_up if workload.padded else loop.warm_up[:1]:
        loop.backward(batch)
        loop.model.zero_grad()
    speck = nn.Parameter(torch.ones(8, dtype=loop.weights[0].dtype, device=loop.device))
    speck.grad = torch.ones_like(speck)
    contender.optimizer([speck])()
    return {"compile_s": loop.seconds()}


def _load_libraries() -> None:
    x = torch.randn(1, 2, 128, 64, device=machine.device(), dtype=torch.bfloat16, requires_grad=True)
    (F.scaled_dot_product_attention(x, x, x, is_causal=True).flatten(0, 2) @ x[0, 0].T).sum().backward()
    machine.synchronize()


def _further_passes(loop: Loop, workload: Workload) -> int:
    """Returns how often the warm-up is repeated. Graphs are captured for shapes that come again."""
    if loop.report is None:
        return 2 if loop.mode else 0  # torch.compile first runs each shape once without.
    # Among batches of many sizes, graphs="auto" may take a while to see three slow steps in a row.
    return 3 if workload.padded else int(loop.on_any_rank("graphs" in loop.report.ran))


def _prepare(workload: Workload, contender: Contender, cache: Path, rehearsed: bool) -> None:
    """Does what needs hardly any of the card."""
    use_cache(cache)
    ranks.take_own_card()
    checkouts.import_package(contender.checkout)
    if rehearsed and contender.family == "compile":
        # Nothing is left to compile, and a pool of compilers starting up would compete with the timed steps.
        torch._inductor.config.compile_threads = 1
    _load_libraries()
    if workload.lora_rank:
        importlib.import_module("peft")
    if contender.family == "ours":
        _ = importlib.import_module("liger_lightning").apply  # It loads on first use.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(workload.config()), None)  # So does the model's code.


def _finish_warm_up(loop: Loop, workload: Workload) -> None:
    for batch in loop.warm_up[1:]:
        loop.step(batch)
    for batch in loop.warm_up * _further_passes(loop, workload):
        loop.step(batch)


def _timed_round(loop: Loop, captures: list[float]) -> tuple[list[float], float | None]:
    """Returns each step's milliseconds, and the peak of allocated memory in GiB."""
    if len(loop.timed) > 1:
        loop.step(loop.timed[-1])  # After a pause, the host has no lead over the card.
    known = None
    # A capture among the timed steps would spoil the time and the peak.
    while loop.on_any_rank(known != len(captures)):
        known = len(captures)
        machine.reset_peak()
        laps = machine.Laps()
        laps.mark()
        for batch in loop.timed:
            last_loss, _ = loop.step(batch)
            laps.mark()
        times = laps.milliseconds()
    if not last_loss.isfinite():
        raise RuntimeError(f"The loss became {last_loss.item()}.")
    return times, machine.peak_gib()


def _peak_with_graphs(loop: Loop, captures: list[float]) -> float:
    """Returns the largest of the steps' peaks in GiB, each with what the graphs' pools held at that step.

    Reading the pools is too slow for a timed round. A step that captures has its pool in its peak already.
    """
    peaks = []
    for batch in loop.timed:
        known = None
        while loop.on_any_rank(known != len(captures)):
            known = len(captures)
            machine.reset_peak()
            loop.step(batch)
        peaks.append(machine.peak_gib(machine.idle_in_pools()))
    return max(peaks)


def measure(
    workload: Workload,
    contender: Contender,
    cache: Path,
    rounds: int = 1,
    rehearsed: bool = False,
    profile: bool = False,
) -> Iterator[Result]:
    """Runs as the job of a `side_by_side.Entrant`."""
    _prepare(workload, contender, cache, rehearsed)
    captures = machine.watch_captures()
    yield {}

    loop = Loop(workload, contender)
    loss, norm = map(float, loop.step(loop.warm_up[0]))
    result: Result = {"loss": loss, "grad_norm": norm, "first_step_s": loop.seconds()}
    result |= {"set_up_s": loop.set_up_seconds, "flops": loop.flops}
    if loop.ranks:
        result |= _of_the_ranks(loop, loop.ranks, workload)
    # graphs="auto" watches whether the card waits for the host, so ours warms up when it has both to itself.
    if loop.report is None:
        _finish_warm_up(loop, workload)
    machine.synchronize()
    yield {}

    if loop.report is not None:
        if loop.device.type == "cuda" and loop.report.backend != "triton":
            raise RuntimeError(f"The {loop.report.backend} back end ran, not Triton.")
        _finish_warm_up(loop, workload)
    gc.freeze()  # A full collection would land on one contender's steps by chance.
    # Padded batches differ in size, so their median would describe only one of them.
    average = statistics.mean if workload.padded else statistics.median
    all_times, peaks = [], []
    for number in range(rounds):
        times, peak = _timed_round(loop, captures)
        all_times.append(times)
        peaks.append(peak)
        result["times"] = [statistics.median(laps) for laps in zip(*all_times, strict=True)]
        result |= {"ms": average(result["times"]), "rounds_ms": list(map(average, all_times))}
        result["peak_gib"] = peak and max(peaks)
        if number == rounds - 1 and loop.on_any_rank(bool(captures)):
            result["peak_gib"] = _peak_with_graphs(loop, captures)
        if loop.report is not None:
            result |= {"report": str(loop.report), "ran": dict(loop.report.ran), "capture_s": sum(captures)}
        if profile and number == rounds - 1:
            result["profile"] = _profile(loop, result["times"][-1] if workload.padded else result["ms"])
        yield result


def _of_the_ranks(loop: Loop, joined: ranks.Ranks, workload: Workload) -> Result:
    """Returns what describes a sharded run, after its first step."""
    result: Result = {"ranks": joined.size, "simulated": joined.link is not None}
    if joined.link is not None:
        result["sent_gib"] = joined.link.bytes_sent / machine.GIB
    if workload.shares_rows and loop.flops:
        result["flops"] = loop.flops / joined.size
    if loop.report is not None:
        from liger_lightning.distributed import plan_of

        result["plan"] = str(plan_of(loop.model))
    return result


def _profile(loop: Loop, step_ms: float) -> Result:
    """The profiler slows the host down, so the step's length is taken from a run without it."""
    kernels = machine.kernel_times(lambda: loop.step(loop.timed[-1]))
    busy = sum(ms for _, ms, _ in kernels)
    return {"busy_ms": busy, "idle": 1 - busy / step_ms, "kernels": kernels[:30]}


def _flops(model: nn.Module, workload: Workload) -> float | None:
    """Returns what a step's real tokens need. Padding and recomputation count for nothing."""
    from liger_lightning.monitor.flops import flop_costs

    costs = flop_costs(model.get_base_model() if workload.lora_rank else model)
    if costs is None:
        return None
    lengths = [length for rows in workload.lengths() for length in rows]

    def pairs(window: int) -> float:
        return sum(min(n, window) * (2 * n - min(n, window) + 1) / 2 for n in lengths)

    total = costs.total(sum(lengths), pairs(workload.length), pairs(costs.window or workload.length))
    # A contender that shares the openings needs less, so no one figure would be true of all.
    return None if workload.opening else total / workload.steps
