"""The largest models for a card, at full size on random weights: a step's time, its peak, and `check`'s.

python -m benchmarks.sizes [--tiny] [--only NAME]

A cap on the process's memory stands for a smaller card.
"""

import argparse
import contextlib
import copy
import gc
import io
import json
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import liger_lightning
from liger_lightning import cli
from liger_lightning.block.memory import SPARE_SHARE
from liger_lightning.distributed.four_bit import give_weight
from liger_lightning.distributed.layers import largest_list
from liger_lightning.distributed.streaming import WeightStream
from liger_lightning.optim import AdamW
from liger_lightning.recipe.config.shipped import SHIPPED
from liger_lightning.recipe.model.four_bit import packed_layers
from liger_lightning.recipe.model.offloading import spread

from . import machine
from .contenders import LEARNING_RATE, MAX_NORM
from .reporting import table
from .workloads import LLAMA_8B, QWEN_7B, Workload, on_device

LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64}
QWEN_14B = QWEN_7B | {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48}
QWEN_14B |= {"num_attention_heads": 40, "num_key_value_heads": 8}


@dataclass(frozen=True)
class Run:
    """Every run has `recompute="full"`."""

    workload: Workload
    state_bits: Any = None
    in_backward: bool = False
    offloads: bool = False
    card_gb: float | None = None


_8B = Workload("8b", LLAMA_8B, 4, 2048, warm_up=2, steps=3)
_14B = Workload("14b", QWEN_14B, 1, 2048, warm_up=2, steps=3)
_70B = Workload("70b", LLAMA_70B, 1, 4096, lora_rank=16, four_bit=True, warm_up=1, steps=2)
RUNS = {
    "8b": Run(_8B),
    "8b-8bit": Run(_8B, state_bits=8),
    "8b-in-backward": Run(_8B, state_bits=8, in_backward=True),
    "14b": Run(_14B, state_bits=8, in_backward=True, card_gb=80),
    "70b-qlora": Run(_70B),
    "70b-qlora-offloaded": Run(_70B, offloads=True, card_gb=24),
}


class Prediction(NamedTuple):
    gib: float
    offloaded_layers: int


def predict(run: Run) -> Prediction:
    """Returns what `check` prints for the run as a recipe."""
    work = run.workload
    adapters = work.lora_rank and {"r": work.lora_rank, "target_modules": "all-linear"}
    usable = run.card_gb and run.card_gb * 1e9 * (1 - SPARE_SHARE) / machine.GIB
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ", HF_DATASETS_CACHE=folder):
        work.config().save_pretrained(folder)
        (rows := Path(folder, "rows.jsonl")).write_text(f'{{"input_ids": {[5] * work.length}}}\n' * work.rows)
        recipe = {
            "trainer": "lightning",
            "model": {"pretrained_model_name_or_path": folder, "master_weights_dtype": "bfloat16"}
            | {"load_in_4bit": work.four_bit, "peft_config": adapters},
            "tokenizer": {"name": str(SHIPPED / "tiny-tokenizer")},
            "train_loader": {"dataset": {"hf_name": str(rows)}},
            "algorithms": {"liger": {"recompute": "full"}},
            "optimizer": {"name": "adamw", "lr": LEARNING_RATE}
            | {"state_bits": run.state_bits, "in_backward": run.in_backward},
            "fsdp_config": {"cpu_offload": True, "memory_gib": usable} if run.offloads else None,
            "callbacks": {"hf_checkpointer": False},
        }
        recipe |= {"max_seq_len": work.length, "max_duration": "1ba", "precision": "amp_bf16"}
        recipe |= {"global_train_batch_size": work.rows, "device_train_microbatch_size": work.rows}
        (path := Path(folder, "recipe.yaml")).write_text(json.dumps(recipe))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            cli.main(["check", str(path)])
    if not (peak := re.search(r"about (\S+) GiB at the peak", printed.getvalue())):
        raise RuntimeError("`check` refused the run.")
    offloaded = re.search(r"frozen weights of (\d+) of", printed.getvalue())
    return Prediction(float(peak[1]), int(offloaded[1]) if offloaded else 0)


def _build(work: Workload, device: torch.device, offloaded_layers: int) -> Any:
    """Packing every layer would take the dense model's memory, so a 4-bit model has copies of one.

    As in a recipe, each offloaded layer leaves the card before the next one comes.
    """
    if not work.four_bit:
        return work.build(device)
    model: Any = work.build(device, layers=1)
    layers, config = largest_list(model), model.config
    config.num_hidden_layers = count = work.config().num_hidden_layers
    first, offloaded = layers.pop(0), spread(range(count), offloaded_layers / count)

    def add_layers() -> Iterator[nn.Module]:
        for number in range(count):
            layers.append(layer := copy.deepcopy(first, {id(config): config}))
            layer.self_attn.layer_idx = number
            for packed in packed_layers(layer).values():
                # Otherwise a copied layer holds its scales twice, and keeps the first layer alive.
                give_weight(packed, packed.weight)
                packed.weight.module = packed
            if number in offloaded:
                yield layer

    if offloaded:
        WeightStream(layers, add_layers(), device)
    else:
        list(add_layers())
    return model


def prepare(run: Run, offloaded_layers: int) -> Callable[[dict[str, Tensor]], Tensor]:
    """Builds the run, and returns a function that takes a step on a batch and gives the loss."""
    device = machine.device()
    model = _build(run.workload, device, offloaded_layers)
    liger_lightning.apply(model, recompute="full")
    optimizer = AdamW(
        [weight for weight in model.parameters() if weight.requires_grad],
        LEARNING_RATE,
        max_grad_norm=None if run.in_backward else MAX_NORM,
        state_bits=run.state_bits,
        in_backward=run.in_backward,
    )

    def step(batch: dict[str, Tensor]) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=run.workload.autocasts):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _cap(gb: float | None) -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(machine.device()).total_memory
        torch.cuda.set_per_process_memory_fraction(min(gb * 1e9 / total, 1.0) if gb else 1.0)


def measure(run: Run, step: Callable[[dict[str, Tensor]], Tensor]) -> tuple[float, float | None, float]:
    """Returns a step's median milliseconds, the peak of allocated GiB over all steps, and the last loss."""
    work, laps = run.workload, machine.Laps()
    warm_up, timed = work.batches(work.config().vocab_size)
    batches = [on_device(batch, machine.device()) for batch in warm_up + timed]
    _cap(run.card_gb)
    machine.reset_peak()
    laps.mark()
    for batch in batches:
        loss = step(batch)
        laps.mark()
    return statistics.median(laps.milliseconds()[len(warm_up) :]), machine.peak_gib(), loss.item()


def row(name: str, run: Run, predicted: Prediction) -> list[str]:
    _cap(None)
    milliseconds, peak, loss = measure(run, prepare(run, predicted.offloaded_layers))
    measured = [f"{peak:.1f}", f"{predicted.gib / peak - 1:+.1%}"] if peak else ["no GPU", ""]
    sizes = [str(predicted.offloaded_layers), f"{milliseconds:.0f}", f"{predicted.gib:.1f}"]
    return [name, *sizes, *measured, f"{loss:.4f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script")
    parser.add_argument("--only", action="append", choices=RUNS, help="one run; may be repeated")
    given = parser.parse_args(argv)
    print(f"{machine.caption(machine.describe())}\n")
    header = ["Run", "Layers offloaded", "Step, ms", "`check` GiB", "Peak GiB", "Error", "Last loss"]
    print(table(header, []), flush=True)
    for name in given.only or RUNS:
        run = RUNS[name]
        if given.tiny:  # With no card to go by, `check` on a CPU offloads every layer.
            run = replace(run, workload=run.workload.tiny(), card_gb=None)
        print(f"| {' | '.join(row(name, run, predict(run)))} |", flush=True)


if __name__ == "__main__":
    main()
