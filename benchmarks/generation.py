"""Generation on Qwen3-1.7B's shape, in interleaved rounds.

    python -m benchmarks.generation --workload generate
    python -m benchmarks.generation --workload apply

`generate` times our sampler beside transformers', with and without LoRA. A figure is a call's best round.

`apply` times transformers' `generate` before and after `apply`.
A figure is the time of a whole call, with its prompt, over the number of tokens that it adds to each row.
Decoding waits for the host, whose speed varies, so each of the call's steps counts with its best time.
"""

import argparse
import copy
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

import liger_lightning

from . import machine
from .processes import Result
from .reporting import publish, save_results, table
from .workloads import QWEN_1_7B, Workload


class _Clock(transformers.StoppingCriteria):
    """It notes when each token is done, and stops nothing."""

    def __init__(self) -> None:
        self.marks = [time.perf_counter()]

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        machine.synchronize()
        self.marks.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def _steps_ms(model: transformers.PreTrainedModel, prompts: Tensor, new_tokens: int) -> list[float]:
    """Returns the time of each token. The first has the prompt's."""
    machine.synchronize()
    clock = _Clock()
    # The config names no token that ends a row, so every call does the same work.
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        do_sample=True,
        stopping_criteria=[clock],
    )
    return [(end - start) * 1e3 for start, end in itertools.pairwise(clock.marks)]


def measure(
    models: dict[str, transformers.PreTrainedModel], prompts: Tensor, new_tokens: int, rounds: int
) -> Result:
    """Returns each model's steps in each round, after one call that warms it up."""
    times: dict[str, list[list[float]]] = {name: [] for name in models}
    for number in range(1 + rounds):
        for name in reversed(models) if number % 2 else models:
            times[name].append(_steps_ms(models[name], prompts, new_tokens))
    return {"rows": len(prompts)} | {name: values[1:] for name, values in times.items()}


def _cells(result: Result) -> list[str]:
    before, after = (statistics.mean(map(min, zip(*result[x], strict=True))) for x in ("before", "after"))
    by_round = [sum(new) / sum(old) for old, new in zip(result["before"], result["after"], strict=True)]
    spread = f"{after / before:.3f} ({min(by_round):.3f} to {max(by_round):.3f} by round)"
    return [str(result["rows"]), f"{before:.2f}", f"{after:.2f}", spread]


def _before_and_after(workload: Workload, arguments: argparse.Namespace) -> None:
    device = machine.device()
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
        f"Each step's best of {arguments.rounds} rounds.",
        table(["Rows", "ms a token before `apply`", "After", "After over before"], map(_cells, results)),
    )


def _samplers(workload: Workload, prompts: Tensor, compiles: bool) -> dict[str, Callable[..., object]]:
    """Returns calls that take `max_new_tokens`. None cuts the distribution off, or ends a row early."""
    plain = workload.build(prompts.device).eval()
    fused = copy.deepcopy(plain)
    liger_lightning.apply(fused)
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    theirs = partial(plain.generate, **inputs, do_sample=True, top_k=0, eos_token_id=None, pad_token_id=0)
    calls = {"transformers": theirs}
    if compiles:  # On a GPU, transformers compiles its step for a static cache.
        calls["transformers, compiled"] = partial(theirs, cache_implementation="static")
    return calls | {"ours": partial(liger_lightning.generate, fused, **inputs, eos_token_id=[])}


def _call_ms(call: Callable[..., object], new_tokens: int) -> float:
    machine.synchronize()
    start = time.perf_counter()
    call(max_new_tokens=new_tokens)
    machine.synchronize()
    return (time.perf_counter() - start) * 1e3


def _time_samplers(workload: Workload, arguments: argparse.Namespace) -> list[Result]:
    """Returns each sampler's times for a whole call, and for one that stops at its first token."""
    device = machine.device()
    prompts = torch.randint(workload.config().vocab_size, (workload.rows, workload.length), device=device)
    calls = _samplers(workload, prompts, arguments.compiled)
    facts = {"rows": workload.rows, "lora": bool(workload.lora_rank), "machine": machine.describe()}
    results = {name: facts | {"sampler": name, "whole": [], "first": []} for name in calls}
    with torch.autocast(device.type, torch.bfloat16, enabled=workload.autocasts):
        for number in range(1 + arguments.rounds):
            for name in reversed(calls) if number % 2 else calls:
                whole, first = _call_ms(calls[name], arguments.new_tokens), _call_ms(calls[name], 1)
                if number:  # The first round warms up.
                    results[name]["whole"].append(whole)
                    results[name]["first"].append(first)
    return list(results.values())


def _beside_transformers(workload: Workload, arguments: argparse.Namespace) -> None:
    results, count = list[Result](), arguments.new_tokens
    for rows, rank in itertools.product(arguments.rows, (None, 16)):
        results += _time_samplers(dataclasses.replace(workload, rows=rows, lora_rank=rank), arguments)
        save_results(arguments.output / "generate.json", results)

    def cells(result: Result) -> list[str]:
        whole, first = min(result["whole"]), min(result["first"])
        names = [str(result["rows"]), "LoRA" if result["lora"] else "none", result["sampler"]]
        return [*names, f"{whole / count:.2f}", f"{(whole - first) / (count - 1):.2f}"]

    publish(
        arguments.output / "generate.md",
        f"{machine.caption(results[0]['machine'])}. Prompts of {workload.length}, {count} new tokens. "
        f"The best of {arguments.rounds} rounds.",
        table(
            ["Rows", "Adapters", "Sampler", "ms a token", "Without the prompt's time"], map(cells, results)
        ),
    )


# For each workload, this has what runs it, its batch sizes and its new tokens.
WORKLOADS = {"apply": (_before_and_after, [64, 1], 32), "generate": (_beside_transformers, [64], 128)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default="apply", help="default: apply")
    add("--rows", nargs="+", type=int, help="batch sizes; default: 64, and also 1 for apply")
    add("--new-tokens", type=int, help="default: 128 for generate, 32 for apply")
    add("--rounds", type=int, default=10, help="default: 10")
    add("--compiled", action="store_true", help="for generate, also time transformers with a static cache")
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for the .json and .md files")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    run, rows, new_tokens = WORKLOADS[arguments.workload]
    arguments.rows = arguments.rows or rows
    arguments.new_tokens = new_tokens if arguments.new_tokens is None else arguments.new_tokens
    if min(*arguments.rows, arguments.new_tokens - 1, arguments.rounds) < 1:
        parser.error("--rows and --rounds must be 1 or more, and --new-tokens 2 or more.")
    if arguments.compiled and arguments.workload != "generate":
        parser.error("--compiled is for --workload generate.")

    workload = Workload("generation", QWEN_1_7B, max(arguments.rows), 256)
    run(workload.tiny() if arguments.tiny else workload, arguments)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
