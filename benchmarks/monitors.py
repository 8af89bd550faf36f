"""What the three monitors cost on the dense workload, and how true their figures are.

    python -m benchmarks.monitors [--tiny] [--optimizer torch] [--rounds 5]

One fit for each installed trainer. The monitors are put in and taken out of the trainer's callbacks between
short blocks of steps, because a power-limited card drifts more between two runs than the monitors cost.
"""

import argparse
import gc
import importlib.util
import logging
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

import liger_lightning
from benchmarks import machine
from benchmarks.reporting import table
from benchmarks.workloads import WORKLOADS
from liger_lightning.optim import AdamW

ON_GPU = torch.cuda.is_available()
# ThroughputMonitor's default window.
WINDOW = 10
# The first step of a block pays for the end of the step before it, and is not counted.
BLOCK = 5
HEADER = [
    "Trainer",
    "ms without",
    "ms with",
    "Cost ± standard error",
    "Syncs added a step",
    "Tokens/s: logged / measured",
    "Peak GB: logged / measured",
]


def plan(rounds: int) -> list[tuple[str, bool]]:
    """For each step, what it is for and whether the monitors are on."""
    # The guard's checks of the first steps are over by the end of the warm-up.
    steps = [("warm-up", True)] * 6 + [("rate", True)] * (WINDOW + 1)
    for index in range(rounds):
        for monitored in (False, True) if index % 2 == 0 else (True, False):
            steps += [("change", monitored)] + [(f"round {index}", monitored)] * (BLOCK - 1)
    for monitored in (True, False):
        steps += [("change", monitored)] + [("syncs", monitored)] * 2
    return steps


class Probe:
    """Hears of the end of each step after the monitors have, and measures with nothing of theirs."""

    def __init__(self, steps: list[tuple[str, bool]], caught: list[Any]) -> None:
        self.steps, self.done = steps, 0
        self.laps = machine.Laps()
        self.syncs: dict[bool, list[int]] = defaultdict(list)
        self.rate_times: list[float] = []
        self.reported: dict[str, float] = {}
        self.unmonitored_peak = 0
        self._caught = caught

    def step_ends(self, logged: Callable[[], dict[str, Any]]) -> bool:
        """Whether the next step is monitored."""
        purpose, monitored = self.steps[self.done]
        self.done += 1
        next_purpose, next_monitored = self.steps[min(self.done, len(self.steps) - 1)]
        self.laps.mark()
        if purpose == "syncs":
            self.syncs[monitored].append(sum("synchronizing" in str(w.message) for w in self._caught))
        self._caught.clear()
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("warn" if next_purpose == "syncs" else "default")

        # The window starts after the first of the steps that are for the rate.
        if purpose == "rate" and (not self.rate_times or next_purpose != "rate"):
            machine.synchronize()
            self.rate_times.append(time.perf_counter())
            self.reported = {name: float(value) for name, value in logged().items()}
        if monitored and not next_monitored:
            machine.reset_peak()
        if self.done == len(self.steps):
            memory = torch.cuda.max_memory_allocated() if ON_GPU else psutil.Process().memory_info().rss
            self.unmonitored_peak = memory
        return next_monitored

    def milliseconds(self, purpose: str, monitored: bool) -> float:
        laps = zip(self.steps[1:], self.laps.milliseconds(), strict=True)
        return statistics.median(lap for step, lap in laps if step == (purpose, monitored))


def report_event_waits() -> None:
    """PyTorch's sync debug mode warns of every sync but this kind."""
    wait = torch.cuda.Event.synchronize

    def reported(event: torch.cuda.Event) -> None:
        if torch.cuda.get_sync_debug_mode():
            warnings.warn("synchronizing with an event", stacklevel=2)
        wait(event)

    torch.cuda.Event.synchronize = reported


def fit_lightning(model: Any, optimizer: Any, loader: DataLoader, probe: Probe) -> None:
    import lightning.pytorch as pl

    from liger_lightning.lightning import MemoryMonitor, ThroughputMonitor, TrainingGuard

    monitors = [ThroughputMonitor(), MemoryMonitor(), TrainingGuard()]

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return optimizer

        def on_train_batch_end(self, *_: Any) -> None:
            monitored = probe.step_ends(lambda: self.trainer.callback_metrics)
            self.trainer.callbacks = monitors if monitored or probe.done == len(probe.steps) else []

    trainer = pl.Trainer(
        devices=1,
        accelerator="cuda" if ON_GPU else "cpu",
        max_epochs=1,
        callbacks=list(monitors),
        gradient_clip_val=None if isinstance(optimizer, AdamW) else 1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.strategy.teardown = lambda: None  # It would move the model and its optimizer to the CPU.
    trainer.fit(Module(), loader)


def fit_composer(model: Any, optimizer: Any, loader: DataLoader, probe: Probe) -> None:
    import composer
    from composer.algorithms import GradientClipping

    from liger_lightning.composer import MemoryMonitor, ThroughputMonitor, TrainingGuard

    monitors = [ThroughputMonitor(), MemoryMonitor(), TrainingGuard()]

    class Module(composer.ComposerModel):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch).loss

        def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
            return outputs

    class Switch(composer.loggers.LoggerDestination):
        def __init__(self) -> None:
            self.logged: dict[str, Any] = {}

        def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
            self.logged.update(metrics)

        def batch_checkpoint(self, state: Any, logger: Any) -> None:
            monitored = probe.step_ends(lambda: self.logged)
            state.callbacks[:] = [*monitors, self] if monitored or probe.done == len(probe.steps) else [self]

    trainer = composer.Trainer(
        model=Module(),
        optimizers=optimizer,
        train_dataloader=loader,
        max_duration="1ep",
        device_train_microbatch_size=len(next(iter(loader))["input_ids"]),  # The loader's own size is 1.
        device="gpu" if ON_GPU else "cpu",
        precision="fp32",  # No autocast: the weights are bf16.
        algorithms=[] if isinstance(optimizer, AdamW) else [GradientClipping("norm", 1.0)],
        callbacks=list(monitors),
        loggers=[Switch()],
        progress_bar=False,
    )
    trainer.fit()
    trainer.close()


def table_row(trainer: str, probe: Probe, rounds: int, tokens: int) -> list[str]:
    off, on = ([probe.milliseconds(f"round {i}", state) for i in range(rounds)] for state in (False, True))
    costs = [100 * (b - a) / a for a, b in zip(off, on, strict=True)]
    rate = WINDOW * tokens / (probe.rate_times[-1] - probe.rate_times[0])
    reported_rate = probe.reported["throughput/tokens_per_sec"]
    peak = probe.unmonitored_peak / 1e9
    reported_peak = probe.reported["memory/peak_allocated_mem" if ON_GPU else "memory/peak_resident_mem"]
    return [
        trainer,
        f"{statistics.fmean(off):.1f}",
        f"{statistics.fmean(on):.1f}",
        f"{statistics.fmean(costs):+.2f}% ± {statistics.stdev(costs) / rounds**0.5:.2f}",
        f"{max(probe.syncs[True]) - max(probe.syncs[False])}" if ON_GPU else "-",
        f"{reported_rate:,.0f} / {rate:,.0f} ({reported_rate / rate - 1:+.2%})",
        f"{reported_peak:.2f} / {peak:.2f} ({reported_peak / peak - 1:+.2%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a dry run, small enough for a CPU")
    parser.add_argument(
        "--optimizer", choices=["ours", "torch"], default="ours", help="torch: its fused AdamW"
    )
    parser.add_argument(
        "--rounds", type=int, default=10, help="pairs of blocks, with and without the monitors"
    )
    arguments = parser.parse_args()
    if not (ON_GPU or arguments.tiny) or arguments.rounds < 2:
        parser.error("this needs a GPU, or --tiny; and --rounds of at least 2")

    dense = WORKLOADS["dense"].tiny() if arguments.tiny else WORKLOADS["dense"]
    model = dense.build(machine.device())
    liger_lightning.apply(model)
    if arguments.optimizer == "ours":
        optimizer = AdamW(model.parameters(), lr=3e-4, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    steps = plan(arguments.rounds)
    ids = torch.randint(model.config.vocab_size, (len(steps), dense.rows, dense.length))
    batches = [{"input_ids": rows, "labels": rows.clone()} for rows in ids]
    loader = DataLoader(batches, batch_size=1, collate_fn=lambda items: items[0])
    logging.disable(logging.INFO)
    report_event_waits()
    gc.freeze()  # A full collection would land on one side's steps by chance.

    rows = []
    for trainer, fit in {"Lightning": fit_lightning, "Composer": fit_composer}.items():
        if importlib.util.find_spec(trainer.lower()):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                probe = Probe(steps, caught)
                fit(model, optimizer, loader, probe)
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("default")
            rows.append(table_row(trainer, probe, arguments.rounds, dense.rows * dense.length))
    print(f"\n{machine.caption(machine.describe())}\n\n{table(HEADER, rows)}")


if __name__ == "__main__":
    main()
