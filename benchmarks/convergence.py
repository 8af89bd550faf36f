"""Whether bf16 with Liger follows an fp32 run as closely as bf16 without it does.

    python -m benchmarks.convergence --data gsm8k.jsonl --tokenizer FOLDER

A Llama of just over 100M random parameters trains through a recipe under each trainer. Runs with one seed
share their first weights and their batches. Exits with 1 if a run fails, or if Liger's mean distance from
fp32 is above the unfused one by more than twice the standard error over seeds.
"""

import argparse
import itertools
import math
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from .machine import caption
from .processes import Result, Workers
from .recipe_runs import TRAINERS, imports_for, run_recipe
from .reporting import load_results, publish, report_failure, save_results, table

# Precision, whether Liger is on, and the colour.
MODES = {
    "fp32": ("fp32", False, "black"),
    "bf16": ("amp_bf16", False, "#e0a458"),
    "bf16 with Liger": ("amp_bf16", True, "#1f77b4"),
}
_GIB_A_RUN = 3.8


def llama(vocabulary: int, tiny: bool) -> tuple[dict[str, Any], int]:
    """The settings and the parameter count. Wide and shallow, because few kernels share a card best."""
    width, least = (64, 0) if tiny else (1024, 100e6)
    vocabulary = math.ceil(vocabulary / 64) * 64
    # q and o; k and v with half as many heads; three MLP matrices, three times as wide; two norms.
    per_layer, rest = (2 + 1 + 9) * width**2 + 2 * width, (vocabulary + 1) * width
    layers = max(math.ceil((least - rest) / per_layer), 2)
    heads = max(width // 64, 2)
    settings = {"model_type": "llama", "vocab_size": vocabulary, "tie_word_embeddings": True}
    settings |= {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    settings |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    return settings, rest + layers * per_layer


def train(arguments: argparse.Namespace, trainer: str, mode: str, seed: int, folder: Path) -> Result:
    torch.set_num_threads(1)
    # cuDNN plans for a tenth of a second on each new length, and nearly every batch here has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    precision, liger, _ = MODES[mode]
    model, parameters = llama(
        len(transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)), arguments.tiny
    )
    settings = {
        "trainer": trainer,
        "seed": seed,
        "max_seq_len": 512,
        "model": {"pretrained": False, "config_overrides": model},
        "tokenizer": {"name": str(arguments.tokenizer.resolve())},
        "train_loader": {"dataset": {"hf_name": str(arguments.data.resolve())}},
        "optimizer": {"name": "decoupled_adamw", "lr": 3e-4},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": f"{arguments.steps // 10}ba", "alpha_f": 0.1},
        "max_duration": f"{arguments.steps}ba",
        "global_train_batch_size": 4,
        "device_train_microbatch_size": 4,
        "precision": precision,
    }
    return run_recipe(settings, liger, folder) | {"parameters": parameters}


Curves = dict[str, dict[int, list[float]]]  # One trainer's losses, by mode and seed.


def _gaps(curves: Curves, mode: str) -> list[list[float]]:
    """For each seed, each step's distance from the fp32 run."""
    runs = curves[mode].items()
    return [[abs(a - b) for a, b in zip(run, curves["fp32"][seed], strict=True)] for seed, run in runs]


def judge(curves: Curves) -> tuple[list[str], bool]:
    unfused, fused = ([statistics.mean(gaps) for gaps in _gaps(curves, mode)] for mode in list(MODES)[1:])
    noise = 2 * math.sqrt((statistics.variance(unfused) + statistics.variance(fused)) / len(fused))
    close = statistics.mean(fused) <= statistics.mean(unfused) + noise
    first, last = (
        statistics.mean(statistics.mean(run[part]) for run in curves["fp32"].values())
        for part in (slice(1), slice(-10, None))
    )
    cells = [f"{statistics.mean(means):.2e} ± {statistics.stdev(means):.1e}" for means in (unfused, fused)]
    return [f"{first:.2f} to {last:.2f}", *cells, "yes" if close else "NO"], close


def draw(by_trainer: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(by_trainer), 6), layout="constrained")
    grid = figure.subplots(2, len(by_trainer), squeeze=False, sharex=True, sharey="row")
    for (top, bottom), (trainer, curves) in zip(grid.T, by_trainer.items(), strict=True):
        for order, (mode, (*_, colour)) in enumerate(MODES.items()):
            losses = next(iter(curves[mode].values()))
            steps = range(1, len(losses) + 1)
            top.plot(steps, losses, color=colour, label=mode, linewidth=2.4 - 0.8 * order)
            if mode != "fp32":
                means = [statistics.mean(step) for step in zip(*_gaps(curves, mode), strict=True)]
                bottom.plot(steps, means, color=colour, linewidth=1)
        top.set_title(trainer.title())
        bottom.set_xlabel("Step")
    grid[0][0].set_ylabel("Loss, first seed")
    grid[1][0].set_ylabel("Distance from fp32, mean over seeds")
    grid[0][0].legend()
    figure.savefig(path, dpi=110)


def _run(arguments: argparse.Namespace) -> list[Result]:
    runs = list(itertools.product(range(arguments.seeds), arguments.trainers, MODES))
    with Workers(imports_for(arguments.trainers), arguments.timeout) as workers:
        jobs = [
            partial(train, arguments, trainer, mode, seed, workers.scratch / str(index))
            for index, (seed, trainer, mode) in enumerate(runs)
        ]
        results = workers.together(jobs, [_GIB_A_RUN] * len(jobs))
    return [
        result | {"seed": seed, "trainer": trainer, "mode": mode, "machine": workers.machine}
        for result, (seed, trainer, mode) in zip(results, runs, strict=True)
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="a JSONL file of question and answer rows")
    add("--tokenizer", type=Path, help="a tokenizer's folder")
    add("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    add("--seeds", type=int, default=3, help="how many; at least 2")
    add("--steps", type=int, default=200)
    add(
        "--output",
        type=Path,
        default=Path("runs/benchmarks"),
        help="folder for convergence.json, .md and .png",
    )
    add("--redraw", type=Path, metavar="JSON", help="run nothing; report on stored results")
    add("--timeout", type=float, default=300, help="seconds for each run")
    add("--tiny", action="store_true", help="a toy model, to try the benchmark itself")
    arguments = parser.parse_args(argv)
    if not arguments.redraw:
        if not (
            arguments.data
            and arguments.data.is_file()
            and arguments.tokenizer
            and arguments.tokenizer.is_dir()
        ):
            parser.error("--data must name a file, and --tokenizer a folder.")
        if arguments.seeds < 2:
            parser.error("--seeds must be 2 or more, to show their noise.")
    results = load_results(arguments.redraw) if arguments.redraw else _run(arguments)
    save_results(arguments.output / "convergence.json", results)
    failures = [result for result in results if "error" in result]
    for result in failures:
        report_failure(f"{result['trainer']}, {result['mode']}, seed {result['seed']}", result)
    whole = [result for result in results if all(result["trainer"] != other["trainer"] for other in failures)]
    if not whole:
        return 1
    by_trainer: dict[str, Curves] = {}
    for result in whole:
        by_trainer.setdefault(result["trainer"], {}).setdefault(result["mode"], {})[result["seed"]] = result[
            "losses"
        ]
    verdicts = {trainer: judge(curves) for trainer, curves in by_trainer.items()}
    first, fused = whole[0], next(result for result in whole if result["backend"])
    publish(
        arguments.output / "convergence.md",
        f"{caption(first['machine'])}. {first['parameters'] / 1e6:.0f}M parameters, "
        f"{len(first['losses'])} steps, Liger on the {fused['backend']} back end "
        f"({', '.join(fused['fused'])}). Mean distance of the loss from the fp32 run's, with its standard "
        f"deviation over {len({result['seed'] for result in whole})} seeds."
        + (
            ""
            if first["machine"]["gib"]
            else " On a CPU every recipe runs in fp32, so the verdict means nothing."
        ),
        table(
            ["Trainer", "fp32 loss", *list(MODES)[1:], "No further, within noise"],
            [[trainer.title(), *cells] for trainer, (cells, _) in verdicts.items()],
        ),
    )
    draw(by_trainer, arguments.output / "convergence.png")
    return int(bool(failures) or not all(close for _, close in verdicts.values()))


if __name__ == "__main__":
    raise SystemExit(main())
