"""A whole GRPO step of a recipe and of TRL's `GRPOTrainer`, on Qwen3-1.7B's shape with LoRA.

    python -m benchmarks.grpo

A step samples 8 replies of 256 tokens to each of 8 prompts of 256, rewards them, and trains on them. Its time
runs from one call of the reward function to the next. TRL runs without vLLM, once for each of its settings.
"""

import argparse
import importlib.util
import itertools
import json
import os
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tokenizers
import transformers

from liger_lightning import cli

from . import machine
from .processes import Result, Workers
from .recipe_runs import imports_for, trl_settings
from .reporting import publish, report_failure, save_results, table
from .workloads import QWEN_1_7B, Workload

# Our graphs="auto" decides in three steps, and captures in the fourth. TRL compiles in its first at most.
_WARM_UP = {"ours": 4, "trl": 2}
_RANK, _RATE = 16, 1e-5
_TRL_SETTINGS: dict[str, dict[str, object]] = {
    "trl": {},
    # TRL never compiles a decoding step, so only this can replay one. Its cache has room for every reply.
    "trl-batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {
            "num_blocks": 192,
            "max_batch_tokens": 2048,
            "use_cuda_graph": True,
        },
    },
    "trl-liger": {"use_liger_kernel": True},
}


@dataclass(frozen=True)
class Sizes:
    prompts: int
    generations: int
    length: int  # Of a prompt, and of a reply.
    microbatch: int
    steps: int  # Those that are timed.


@dataclass(frozen=True)
class _RewardCall:
    began: float
    tokens: int
    peak_gib: float | None  # This is since the call before, with what CUDA graphs held.
    ended: float


_CALLS: list[_RewardCall] = []


def parity(completion_ids: list[list[int]], **_: object) -> list[float]:
    machine.synchronize()
    began, peak_gib = time.perf_counter(), machine.peak_gib(machine.idle_in_pools())
    machine.reset_peak()
    _CALLS.append(_RewardCall(began, sum(map(len, completion_ids)), peak_gib, time.perf_counter()))
    return [float(sum(ids) % 2) for ids in completion_ids]


def _write_inputs(workload: Workload, sizes: Sizes, folder: Path) -> Result:
    """Writes a model with random weights, and prompts. The end token is so rare that few replies end."""
    model = workload.base(machine.device())
    model.save_pretrained(folder / "model")
    words = [f"w{number}" for number in range(model.config.vocab_size)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=words[-1])
    tokenizer.save_pretrained(folder / "model")
    draw = random.Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(sizes.prompts * (_WARM_UP["ours"] + sizes.steps)):
            print(json.dumps({"prompt": " ".join(draw.choices(words[:-1], k=sizes.length))}), file=file)
    return {}


def _measured(sizes: Sizes) -> Result:
    steps = list(itertools.pairwise(_CALLS))[-sizes.steps :]
    return {
        "seconds": [call.began - before.ended for before, call in steps],
        "sampled_tokens": [call.tokens for _, call in steps],
        "peak_gib": max(call.peak_gib or 0 for _, call in steps) or None,
    }


def _ours(sizes: Sizes, folder: Path) -> Result:
    os.environ["HF_DATASETS_CACHE"] = str(folder / "tokens")
    model = {"pretrained_model_name_or_path": str(folder / "model"), "master_weights_dtype": "bfloat16"}
    objective = {"name": "grpo", "rewards": [f"{__name__}:parity"], "generations": sizes.generations}
    recipe = {
        "trainer": "lightning",
        "run_dir": str(folder / "ours"),
        "model": model
        | {"peft_config": {"r": _RANK, "target_modules": "all-linear"}, "complete_peft_config": False},
        "objective": objective | {"max_new_tokens": sizes.length},
        "max_seq_len": sizes.length + 1,
        "train_loader": {"dataset": {"hf_name": str(folder / "prompts.jsonl")}},
        "algorithms": {"liger": {}, "gradient_clipping": {"clipping_threshold": 1.0}},
        "optimizer": {"name": "adamw", "lr": _RATE},
        "max_duration": f"{_WARM_UP['ours'] + sizes.steps}ba",
        "global_train_batch_size": sizes.prompts,
        "device_train_microbatch_size": sizes.microbatch,
        "callbacks": {"hf_checkpointer": False, "memory_monitor": False},  # That monitor resets the peak.
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    if cli.main(["train", str(folder / "recipe.yaml")]):
        raise RuntimeError("The recipe failed.")
    return _measured(sizes)


def _trl(name: str, sizes: Sizes, folder: Path) -> Result:
    import datasets
    import peft
    import trl

    config = trl.GRPOConfig(
        str(folder / name),
        model_init_kwargs={"dtype": "bfloat16"},
        num_generations=sizes.generations,
        max_completion_length=sizes.length,
        per_device_train_batch_size=sizes.microbatch,
        gradient_accumulation_steps=sizes.prompts * sizes.generations // sizes.microbatch,
        max_steps=_WARM_UP["trl"] + sizes.steps,
        learning_rate=_RATE,
        **trl_settings(),
        **_TRL_SETTINGS[name],
    )
    rows = datasets.Dataset.from_list(
        list(map(json.loads, (folder / "prompts.jsonl").read_text().splitlines()))
    )
    adapters = peft.LoraConfig(r=_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", padding_side="left")
    trl.GRPOTrainer(
        str(folder / "model"), parity, config, rows, processing_class=tokenizer, peft_config=adapters
    ).train()
    return _measured(sizes)


def _cells(result: Result) -> list[str]:
    if "error" in result:
        return [result["name"], "failed", "", ""]
    seconds, peak = result["seconds"], result["peak_gib"]
    spread = f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"
    return [
        result["name"],
        spread,
        f"{statistics.mean(result['sampled_tokens']):,.0f}",
        f"{peak:.1f}" if peak else "-",
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, contenders = parser.add_argument, ["ours", *_TRL_SETTINGS]
    installed = contenders if importlib.util.find_spec("liger_kernel") else contenders[:-1]
    add("--contenders", nargs="+", choices=contenders, default=installed, help="default: all that can run")
    add("--steps", type=int, default=5, help="timed steps, after a warm-up; default: 5")
    add("--microbatch", type=int, choices=[1, 2, 4, 8, 16, 32, 64], default=16, help="replies; default: 16")
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for grpo.json and .md")
    add("--tiny", action="store_true", help="toy sizes, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more.")

    workload, steps = Workload("grpo", QWEN_1_7B, 8, 256), arguments.steps
    sizes = Sizes(8, 8, 256, arguments.microbatch, steps)
    if arguments.tiny:
        workload, sizes = workload.tiny(), Sizes(2, 2, 4, min(arguments.microbatch, 4), steps)
    results = []
    with Workers(imports_for(["lightning"]), timeout=1800) as workers:
        if "error" in (written := workers.run(partial(_write_inputs, workload, sizes, workers.scratch))):
            raise SystemExit(written["details"])
        for name in arguments.contenders:
            result = workers.run(
                partial(_ours if name == "ours" else partial(_trl, name), sizes, workers.scratch)
            )
            if "error" in result:
                report_failure(name, result)
            results.append(result | {"name": name, "sizes": vars(sizes), "machine": workers.machine})
            save_results(arguments.output / "grpo.json", results)
    publish(
        arguments.output / "grpo.md",
        f"{machine.caption(workers.machine)}. {sizes.prompts} prompts of {sizes.length} tokens, each with "
        f"{sizes.generations} replies of up to {sizes.length}, in microbatches of {sizes.microbatch}.",
        table(["Contender", "Seconds a step", "Tokens sampled", "Peak GiB"], map(_cells, results)),
    )
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
