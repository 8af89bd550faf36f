"""What FP8 does to a pretrained model's gradients and to its finetuning, with every product forced into it.

    python -m benchmarks.fp8_learning gradients --data gsm8k.jsonl
    python -m benchmarks.fp8_learning convergence --data gsm8k.jsonl

`gradients` exits with 1 if some parameter's error against fp32 is over 1.1 times torchao's, and
`convergence` if the mean held-out loss is over 1% from bf16's. A CPU emulates FP8, and uses fp32 for bf16.
"""

import argparse
import importlib.util
import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import liger_lightning
from liger_lightning.rewrite.runtime.fp8 import choice

from . import fp8_peer, machine
from .answers import batch_of, held_out_loss
from .processes import Result
from .reporting import publish, save_results, table
from .workloads import Batch

OURS, PEER = "ours", "torchao, by tensor"


def _ours(model: Any, in_fp8: bool = True) -> Any:
    choice.LEAST_TOKENS = choice.LEAST_WIDTH = 0
    return liger_lightning.apply(model, fp8=in_fp8, strict=True)


def _model(arguments: argparse.Namespace) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).float()
    return model.to(machine.device()).train()


def _backward(model: Any, batch: Batch, autocasts: bool = True) -> float:
    with torch.autocast("cuda", torch.bfloat16, enabled=autocasts and torch.cuda.is_available()):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.item()


def _gradients(model: Any, batch: Batch, autocasts: bool = True) -> list[Tensor]:
    model.zero_grad()
    _backward(model, batch, autocasts)
    return [weight.grad for weight in model.parameters()]


def gradients(arguments: argparse.Namespace, tokenizer: Any, rows: list[dict[str, str]]) -> bool:
    ways: dict[str, Callable[[Any], Any]] = {OURS: _ours}
    if importlib.util.find_spec("torchao"):
        ways[PEER] = partial(fp8_peer.convert, pads=True)
        # As precise, but each value rounds another way. It shows how much of a ratio is luck.
        ways["torchao, scales in powers of two"] = partial(ways[PEER], round_scales_to_power_of_2=True)
    if torch.cuda.is_available():
        ways["ours in bf16"] = partial(_ours, in_fp8=False)
    exact, models = _model(arguments), {name: _model(arguments) for name in ways}
    for name, change in ways.items():
        change(models[name])
    names, squares = [name for name, _ in exact.named_parameters()], dict.fromkeys(ways, 0.0)
    for start in range(0, arguments.batches * arguments.rows, arguments.rows):
        batch = batch_of(tokenizer, rows[start : start + arguments.rows])
        truth = _gradients(exact, batch, False)
        for name, model in models.items():
            pairs = zip(_gradients(model, batch), truth, strict=True)
            squares[name] += torch.stack([(ours - x).norm() / x.norm() for ours, x in pairs]).cpu() ** 2
    errors: dict[str, Any] = {name: (total / arguments.batches) ** 0.5 for name, total in squares.items()}
    stored = [{"way": way, "errors": dict(zip(names, x.tolist(), strict=True))} for way, x in errors.items()]
    save_results(arguments.output / "fp8_gradients.json", stored)
    header, cells = ["", "Median error", "Worst"], []
    for name, error in errors.items():
        cells.append([name, f"{error.median():.1%}", f"{error.max():.1%}"])
        if PEER in errors:
            ratio = error / errors[PEER]
            cells[-1] += [f"{ratio.median():.2f}", f"{ratio.max():.2f}", f"{(ratio > 1.1).sum()}"]
    if PEER in errors:
        header += ["Median over torchao's", "Worst", "Parameters over 1.1"]
    publish(
        arguments.output / "fp8_gradients.md",
        f"{machine.caption(machine.describe())}. The distance from fp32 of each of {len(names)} parameters' "
        f"gradients, as the root mean square over {arguments.batches} batches of {arguments.rows} rows.",
        table(header, cells),
        "" if PEER in errors else "torchao is not installed, so there is no verdict.",
    )
    return PEER not in errors or bool((errors[OURS] <= 1.1 * errors[PEER]).all())


def _finetune(
    arguments: argparse.Namespace, tokenizer: Any, rows: list[dict[str, str]], in_fp8: bool, seed: int
) -> Result:
    """The weights are scored by plain transformers in fp32."""
    rows, held_out = (
        rows[: -arguments.held_out],
        [batch_of(tokenizer, [x]) for x in rows[-arguments.held_out :]],
    )
    model, losses = _model(arguments), []
    result: Result = {} if seed or in_fp8 else {"before": held_out_loss(model, held_out)}
    report = _ours(model.train(), in_fp8)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, arguments.steps)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    for chosen in order.split(arguments.rows)[: arguments.steps]:
        losses.append(_backward(model, batch_of(tokenizer, [rows[number] for number in chosen])))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if in_fp8 and report.ran.get("fp8") != report.fused["fp8"]:
        raise RuntimeError(f"Not every product ran in FP8, so this shows too little.\n{report}")
    liger_lightning.revert(model)
    loss = held_out_loss(model, held_out)
    print("FP8" if in_fp8 else "without", f"seed {seed}: {loss:.4f}", flush=True)
    return result | {"fp8": in_fp8, "seed": seed, "losses": losses, "held_out": loss}


def _draw(results: list[Result], labels: dict[bool, str], path: Path) -> None:
    from matplotlib.figure import Figure

    seeds = 1 + max(result["seed"] for result in results)
    figure = Figure(figsize=(4 * seeds, 3.2), layout="constrained")
    (panels,) = figure.subplots(1, seeds, squeeze=False, sharey=True)
    for result in results:
        panel, steps = panels[result["seed"]], range(1, len(result["losses"]) + 1)
        panel.plot(steps, result["losses"], label=labels[result["fp8"]], linewidth=2.2 - 1.2 * result["fp8"])
        panel.set(title=f"Seed {result['seed']}", xlabel="Step")
    panels[0].set_ylabel("Training loss")
    panels[0].legend()
    figure.savefig(path, dpi=110)


def convergence(arguments: argparse.Namespace, tokenizer: Any, rows: list[dict[str, str]]) -> bool:
    results = []
    for seed in range(arguments.seeds):
        for in_fp8 in (False, True):
            results.append(_finetune(arguments, tokenizer, rows, in_fp8, seed))
            save_results(arguments.output / "fp8_convergence.json", results)
    on_gpu = torch.cuda.is_available()
    labels = {False: "bf16" if on_gpu else "fp32", True: "FP8" if on_gpu else "FP8, emulated"}
    losses = {in_fp8: [x["held_out"] for x in results if x["fp8"] == in_fp8] for in_fp8 in labels}
    gap = statistics.fmean(losses[True]) / statistics.fmean(losses[False]) - 1
    cells = [
        [labels[key], *(f"{x:.4f}" for x in (*own, statistics.fmean(own)))] for key, own in losses.items()
    ]
    publish(
        arguments.output / "fp8_convergence.md",
        f"{machine.caption(machine.describe())}. {arguments.steps} steps of {arguments.rows} rows. "
        f"The loss on {arguments.held_out} held-out rows starts at {results[0]['before']:.4f}. "
        f"FP8's ends {gap:+.2%} away.",
        table(["Held-out loss", *(f"Seed {seed}" for seed in range(arguments.seeds)), "Mean"], cells),
    )
    _draw(results, labels, arguments.output / "fp8_convergence.png")
    return abs(gap) <= 0.01


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("what", choices=["gradients", "convergence"])
    add("--data", type=Path, required=True, help="JSONL with `question` and `answer`")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub name or a folder")
    add("--rows", type=int, default=8, help="in a batch")
    add("--batches", type=int, default=16, help="for gradients")
    add("--steps", type=int, default=140)
    add("--lr", type=float, default=1e-4)
    add("--held-out", type=int, default=128, help="rows")
    add("--seeds", type=int, default=3)
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for the tables and the curves")
    arguments = parser.parse_args(argv)
    if min(arguments.rows, arguments.batches, arguments.steps, arguments.held_out, arguments.seeds) < 1:
        parser.error("every count must be 1 or more.")
    if not arguments.data.is_file():
        parser.error("--data must name a file.")
    rows = [json.loads(line) for line in arguments.data.read_bytes().splitlines() if line.strip()]
    trains = arguments.what == "convergence"
    needed = arguments.rows * (arguments.steps if trains else arguments.batches) + arguments.held_out * trains
    if len(rows) < needed:
        parser.error(f"{arguments.data} has {len(rows)} rows, and this run needs {needed}.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans for a tenth of a second on each new length.
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    return int(not (convergence if trains else gradients)(arguments, tokenizer, rows))


if __name__ == "__main__":
    raise SystemExit(main())
