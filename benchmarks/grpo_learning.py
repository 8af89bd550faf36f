"""Held-out reward while grpo.yaml trains, beside TRL's `GRPOTrainer` with the same settings.

    python -m benchmarks.grpo_learning

The two draw other random numbers, so their curves agree only within the seeds' spread.
Exits with 1 if a run fails.
"""

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

from liger_lightning import cli, rewards

from .checkouts import ROOT
from .machine import caption
from .processes import Result, Workers
from .recipe_runs import imports_for, trl_settings
from .reporting import publish, report_failure, save_results, table

_RECIPE = ROOT / "yamls/grpo.yaml"
_SETTINGS = yaml.safe_load(_RECIPE.read_text())
_BETAS = [0.9, 0.95]
_GIB_A_RUN = 6


def _curve(rows: list[dict[str, Any]]) -> Result:
    return {"curve": [[row["step"], row["eval_reward"]] for row in rows if "eval_reward" in row]}


def _ours(arguments: argparse.Namespace, seed: int, folder: Path) -> Result:
    torch.set_num_threads(1)
    os.environ["HF_DATASETS_CACHE"] = str(folder.with_suffix(".tokens"))
    overrides = [f"run_dir={folder}", f"seed={seed}", "trainer=lightning", f"optimizer.betas={_BETAS}"]
    overrides += [f"max_duration={arguments.steps}ba", f"eval_interval={arguments.interval}ba"]
    overrides += [f"model.pretrained_model_name_or_path={arguments.model}", "callbacks.hf_checkpointer=false"]
    if cli.main(["train", str(_RECIPE), *overrides]):
        raise RuntimeError("The recipe failed.")
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    return _curve([{"step": 0, "eval_reward": rows[0]["initial_eval_reward"]}, *rows])


def _conversations(loader: str) -> list[dict[str, Any]]:
    path = _RECIPE.parent / _SETTINGS[loader]["dataset"]["hf_name"]
    return [
        {
            "prompt": [{"role": "system", "content": x["system"]}, {"role": "user", "content": x["prompt"]}],
            "answer": x["answer"],
        }
        for x in map(json.loads, path.read_text().splitlines())
    ]


def _trl(arguments: argparse.Namespace, seed: int, folder: Path) -> Result:
    import datasets
    import trl

    torch.set_num_threads(1)
    objective = _SETTINGS["objective"]
    replies = _SETTINGS["global_train_batch_size"] * objective["generations"]
    config = trl.GRPOConfig(
        str(folder),
        seed=seed,
        model_init_kwargs={"dtype": "float32"},
        num_generations=objective["generations"],
        max_completion_length=objective["max_new_tokens"],
        temperature=objective["temperature"],
        per_device_train_batch_size=replies,
        per_device_eval_batch_size=replies,
        learning_rate=_SETTINGS["optimizer"]["lr"],
        lr_scheduler_type="constant",
        adam_beta1=_BETAS[0],
        adam_beta2=_BETAS[1],
        max_steps=arguments.steps,
        eval_strategy="steps",
        eval_steps=arguments.interval,
        eval_on_start=True,
        **trl_settings(),
    )
    train, held_out = (datasets.Dataset.from_list(_conversations(x)) for x in ("train_loader", "eval_loader"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    trainer = trl.GRPOTrainer(
        arguments.model, rewards.final_answer, config, train, held_out, processing_class=tokenizer
    )
    trainer.train()
    return _curve(trainer.state.log_history)


_CONTENDERS = {"ours": _ours, "trl": _trl}


def _cells(name: str, results: list[Result]) -> list[str]:
    curves = [[reward for _, reward in result["curve"]] for result in results if result["name"] == name]
    by_step = zip(*curves, strict=True)
    return [name, *(f"{statistics.mean(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in by_step)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=_SETTINGS["model"]["pretrained_model_name_or_path"], help="a Hub name or folder")
    add("--seeds", type=int, default=3, help="how many; default: 3")
    add("--steps", type=int, default=16, help="default: 16, which is one epoch")
    add("--interval", type=int, default=4, help="steps between evaluations; default: 4")
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for grpo_learning.json and .md")
    arguments = parser.parse_args(argv)
    if min(arguments.seeds, arguments.steps, arguments.interval) < 1 or arguments.steps % arguments.interval:
        parser.error("--seeds and --interval must be 1 or more, and --steps a multiple of --interval.")

    runs = list(itertools.product(_CONTENDERS, range(arguments.seeds)))
    with Workers(imports_for(["lightning"]), timeout=1800) as workers:
        jobs = [
            partial(_CONTENDERS[name], arguments, seed, workers.scratch / f"{name}-{seed}")
            for name, seed in runs
        ]
        results = [
            result | {"name": name, "seed": seed, "machine": workers.machine}
            for result, (name, seed) in zip(
                workers.together(jobs, [_GIB_A_RUN] * len(jobs)), runs, strict=True
            )
        ]
    save_results(arguments.output / "grpo_learning.json", results)
    if failures := [result for result in results if "error" in result]:
        for result in failures:
            report_failure(f"{result['name']}, seed {result['seed']}", result)
        return 1
    publish(
        arguments.output / "grpo_learning.md",
        f"{caption(workers.machine)}. Held-out reward: the mean and the range over {arguments.seeds} seeds.",
        table(
            ["Trainer", *(f"Step {step}" for step, _ in results[0]["curve"])],
            [_cells(name, results) for name in _CONTENDERS],
        ),
    )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
