"""transformers' `generate` before and after `apply`, in interleaved rounds, on Qwen3-1.7B's shape.

    python -m benchmarks.generation

A figure is the time of a whole call, with its prompt, over the number of tokens that it adds to each row.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

import liger_lightning

from . import machine
from .processes import Result
from .reporting import publish, save_results, table
from .workloads import Workload

QWEN_1_7B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144}
QWEN_1_7B |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN_1_7B |= {"tie_word_embeddings": True}


def _ms_per_token(model: transformers.PreTrainedModel, prompts: Tensor, new_tokens: int) -> float:
    machine.synchronize()
    began = time.perf_counter()
    # The config names no token that ends a row, so every call does the same work.
    tokens = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new_tokens, do_sample=True
    )
    machine.synchronize()
    return (time.perf_counter() - began) * 1e3 / (tokens.shape[1] - prompts.shape[1])


def measure(
    models: dict[str, transformers.PreTrainedModel], prompts: Tensor, new_tokens: int, rounds: int
) -> Result:
    """Returns each model's time in each round, after one call that warms it up."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for number in range(1 + rounds):
        for name in reversed(models) if number % 2 else models:
            times[name].append(_ms_per_token(models[name], prompts, new_tokens))
    return {"rows": len(prompts)} | {name: values[1:] for name, values in times.items()}


def _cells(result: Result) -> list[str]:
    before, after = result["before"], result["after"]
    ratios = [new / old for old, new in zip(before, after, strict=True)]
    medians = [f"{statistics.median(times):.2f}" for times in (before, after)]
    spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    return [str(result["rows"]), *medians, spread]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", type=int, default=[64, 1], help="batch sizes; default: 64 1")
    add("--new-tokens", type=int, default=32, help="default: 32")
    add("--rounds", type=int, default=6, help="default: 6")
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for generation.json and .md")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    if min(*arguments.rows, arguments.new_tokens, arguments.rounds) < 1:
        parser.error("--rows, --new-tokens and --rounds must be 1 or more.")

    workload = Workload("generation", QWEN_1_7B, max(arguments.rows), 256)
    workload, device = workload.tiny() if arguments.tiny else workload, machine.device()
    plain = workload.base(device).eval()
    models = {"before": plain, "after": copy.deepcopy(plain)}
    print(liger_lightning.apply(models["after"]), flush=True)
    results, description = [], machine.describe()
    for rows in arguments.rows:
        prompts = torch.randint(plain.config.vocab_size, (rows, workload.length), device=device)
        result = measure(models, prompts, arguments.new_tokens, arguments.rounds)
        results.append(result | {"machine": description})
        save_results(arguments.output / "generation.json", results)
        print("Batch of {}: {} ms a token before, {} after, ratio {}".format(*_cells(result)), flush=True)
    publish(
        arguments.output / "generation.md",
        f"{machine.caption(description)}. Prompts of {workload.length}, {arguments.new_tokens} new tokens. "
        f"Medians of {arguments.rounds} rounds.",
        table(["Rows", "ms a token before `apply`", "After", "After over before"], map(_cells, results)),
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
