"""Workloads through the trainers, with and without Liger, beside the bare loop.

    python -m benchmarks.trainers

Every run has our AdamW and rows of the same lengths. "Callback" is a user's own LightningModule. The other
two are recipes, whose step also collates its batch, runs the default monitors and writes its metrics.
In images, a recipe also decodes and processes JPEG files, where the others are given the pixel values.
"""

import argparse
import dataclasses
import gc
import itertools
import os
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from liger_lightning.optim import AdamW

from . import loop, machine, side_by_side
from .contenders import LEARNING_RATE, MAX_NORM, Contender
from .processes import Result, Workers
from .recipe_runs import TRAINERS, imports_for, run_recipe
from .reporting import publish, report_failure, save_results, table
from .rows import write_rows
from .steps_report import cell
from .workloads import WORKLOADS, Workload

# Rounds of it. The later ones capture the graphs for the shapes that came before `auto` had decided.
WARM_UP = 3
NAMES = ["sft", "small", "chat", "images"]
WAYS = ["callback", *TRAINERS]


class _Steps:
    """Times the steps of whichever optimizer runs next."""

    def __init__(self, workload: Workload) -> None:
        self.timed, self.laps, self.peaks, self.pool = workload.steps, machine.Laps(), list[float](), 0.0
        self.planned = workload.steps + WARM_UP * (workload.steps if workload.padded else workload.warm_up)
        register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, *_: object) -> None:
        self.laps.mark()
        self.peaks.append(machine.peak_gib() or 0)  # On every step, because the memory monitor resets it.
        if len(self.peaks) == self.planned - self.timed:
            machine.reset_peak()
            gc.freeze()  # As in the bare loop.
        if len(self.peaks) == self.planned:
            self.pool = machine.idle_in_pools() / machine.GIB

    def result(self) -> Result:
        if len(self.peaks) != self.planned:
            raise RuntimeError(f"{self.planned} steps were planned, but {len(self.peaks)} were taken.")
        times = self.laps.milliseconds()[-self.timed :]
        return {
            "ms": statistics.mean(times),
            "times": times,
            "peak_gib": max(self.peaks[-self.timed :]) + self.pool,
        }


def through_callback(workload: Workload, liger: bool, cache: Path) -> Result:
    import lightning.pytorch as pl

    from liger_lightning import Liger

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.build(machine.device())

        def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
            return self.model(**batch, use_cache=False).loss

        def configure_optimizers(self) -> Any:
            return AdamW(
                [x for x in self.parameters() if x.requires_grad], LEARNING_RATE, max_grad_norm=MAX_NORM
            )

    loop.use_cache(cache)
    trainer = pl.Trainer(
        devices=1,
        max_epochs=1,
        precision="bf16-mixed" if workload.autocasts else "32-true",  # The latter leaves bf16 weights alone.
        callbacks=[Liger()] if liger else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.strategy.teardown = lambda: None  # It would move the model and its optimizer to the CPU.
    steps, (warm_up, timed) = _Steps(workload), workload.batches(workload.vocabulary())
    trainer.fit(Module(), DataLoader(warm_up * WARM_UP + timed, None, pin_memory=torch.cuda.is_available()))
    return steps.result()


def recipe_for(workload: Workload, trainer: str, data: Path) -> dict[str, Any]:
    model = {"pretrained": False, "config_overrides": workload.model}
    model |= {"master_weights_dtype": "bfloat16" if workload.precision == "bf16" else "float32"}
    if workload.lora_rank:
        model |= {"peft_config": {"r": workload.lora_rank, "target_modules": "all-linear"}}
    return {
        "trainer": trainer,
        "max_seq_len": workload.length,
        "model": model,
        "tokenizer": {"name": str(data)},
        "train_loader": {"dataset": {"hf_name": str(data / "rows.jsonl"), "shuffle": False}},
        "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "weight_decay": 0.01},
        "max_duration": "1ep",
        "global_train_batch_size": workload.rows,
        "device_train_microbatch_size": workload.rows,
        "precision": "amp_bf16",
    }


def through_recipe(workload: Workload, trainer: str, liger: bool, folder: Path, cache: Path) -> Result:
    """The workload's data is in the folder above `folder`."""
    loop.use_cache(cache)
    steps = _Steps(workload)
    run_recipe(recipe_for(workload, trainer, folder.parent), liger, folder)
    return steps.result()


def _measure(
    workers: Workers, workload: Workload, sides: list[bool], trainers: list[str]
) -> Iterator[Result]:
    data, cache = workers.scratch / workload.name, workers.caches / "trainers"
    if "error" in (written := workers.run(partial(write_rows, workload, WARM_UP, data))):
        raise SystemExit(written["details"])
    for liger, way in itertools.product(sides, ("bare loop", *trainers)):
        if way in TRAINERS:
            result = workers.run(
                partial(through_recipe, workload, way, liger, data / f"{way}-{liger}", cache)
            )
        elif way == "callback":
            result = workers.run(partial(through_callback, workload, liger, cache))
        else:
            contender = Contender(way, way, "ours" if liger else "transformers", our_optimizer=True)
            job = partial(loop.measure, workload, contender, cache)
            ((_, result),) = side_by_side.run(workers, [side_by_side.Entrant(workload.name, way, job, 1)])
        if "error" in result:
            report_failure(f"{workload.name}, {way}, Liger {liger}", result)
        yield result | {"workload": workload.name, "way": way, "liger": liger, "machine": workers.machine}


def _row(results: list[Result], liger: bool) -> list[str]:
    bare, *others = (result for result in results if result["liger"] == liger)
    cells = [
        cell(result) + (f" ({result['ms'] / bare['ms'] - 1:+.1%})" if "ms" in result and "ms" in bare else "")
        for result in others
    ]
    return [bare["workload"], "With Liger" if liger else "Without", cell(bare), *cells]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=NAMES, default=NAMES)
    add("--trainers", nargs="+", choices=WAYS, default=WAYS)
    add("--liger", nargs="+", choices=["on", "off"], default=["on", "off"])
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for trainers.json and .md")
    add("--caches", type=Path, help="keep compiled kernels in this folder, for later runs")
    add("--timeout", type=float, default=120, help="seconds for each run")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    sides = [side == "on" for side in arguments.liger]
    # Without Liger, full logits of ever-changing lengths nearly fill an 80 GB card, and must not fragment it.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    results: list[Result] = []
    # peft imports bitsandbytes, which starts CUDA, and that ends forking.
    trainers = [way if way in TRAINERS else "lightning" for way in arguments.trainers]
    rows, imports = [], imports_for(trainers) + ([] if find_spec("bitsandbytes") else ["peft"])
    with Workers(imports, arguments.timeout) as workers:
        workers.caches = arguments.caches or workers.scratch
        for name in arguments.workloads:
            workload = dataclasses.replace(WORKLOADS[name], pad_to=1)  # A recipe pads to the longest row.
            own = list(
                _measure(workers, workload.tiny() if arguments.tiny else workload, sides, arguments.trainers)
            )
            save_results(arguments.output / "trainers.json", results := results + own)
            rows += [_row(own, side) for side in sides]
    publish(
        arguments.output / "trainers.md",
        f"{machine.caption(workers.machine)}. ms a step / peak GiB, and the time over the bare loop's.",
        table(["Workload", "", "Bare loop", *map(str.title, arguments.trainers)], rows),
    )
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
