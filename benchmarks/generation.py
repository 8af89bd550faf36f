"""transformers' `generate` before and after `apply`, in interleaved rounds, on Qwen3-1.7B's shape.

    python -m benchmarks.generation

A figure is the time of a whole call, with its prompt, over the number of tokens that it adds to each row.
Decoding waits for the host, whose speed varies, so each of the call's steps counts with its best time.
"""

import argparse
import copy
import itertools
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", type=int, default=[64, 1], help="batch sizes; default: 64 1")
    add("--new-tokens", type=int, default=32, help="default: 32")
    add("--rounds", type=int, default=10, help="default: 10")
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
        f"Each step's best of {arguments.rounds} rounds.",
        table(["Rows", "ms a token before `apply`", "After", "After over before"], map(_cells, results)),
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
