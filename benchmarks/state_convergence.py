"""Whether a model learns as much with AdamW's state in 8 bits as with torch's AdamW in fp32.

    python -m benchmarks.state_convergence --data gsm8k.jsonl

Every weight of a pretrained model trains, in fp32. Runs with one seed share their batches. Exits with 1 if
the mean held-out loss with 8-bit state is not between full state's best seed and its worst.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import transformers

import liger_lightning
from liger_lightning.optim import AdamW

from . import machine
from .answers import Answers, parse
from .reporting import publish, table

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "Full state": partial(torch.optim.AdamW, fused=True),
    "8-bit state": partial(AdamW, state_bits=8),
}


def _model(name: str) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name).to(machine.device(), torch.float32)


def train(arguments: argparse.Namespace, answers: Answers, kind: str, seed: int) -> float:
    model = _model(arguments.model)
    liger_lightning.apply(model)
    answers.teach(model, OPTIMIZERS[kind](model.parameters(), arguments.lr), seed)
    liger_lightning.revert(model)
    return answers.held_out_loss(model)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-4, help="at the first step")
    arguments = parse(parser, argv)
    answers = Answers(arguments)
    before = answers.held_out_loss(_model(arguments.model))
    losses: dict[str, list[float]] = {kind: [] for kind in OPTIMIZERS}
    for seed in range(arguments.seeds):
        for kind, found in losses.items():
            found.append(train(arguments, answers, kind, seed))
            print(kind, seed, f"{found[-1]:.4f}", flush=True)
    rows = [
        [kind, f"{before:.4f}", ", ".join(f"{loss:.4f}" for loss in found), f"{statistics.fmean(found):.4f}"]
        for kind, found in losses.items()
    ]
    publish(
        arguments.output / "state_convergence.md",
        machine.caption(machine.describe()),
        table(["Held-out loss", "Before", "After, by seed", "Mean"], rows),
    )
    full, ours = losses.values()
    return int(not min(full) <= statistics.fmean(ours) <= max(full))


if __name__ == "__main__":
    raise SystemExit(main())
