"""A pretrained model learns to answer a file's questions, and is scored on the file's last rows."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from . import machine
from .workloads import IGNORED, Batch, on_device

_ROWS = 2


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.formatter_class, add = argparse.RawDescriptionHelpFormatter, parser.add_argument
    add("--data", type=Path, required=True, help="JSONL with `question` and `answer`")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--steps", type=int, default=40, help=f"of {_ROWS} rows each")
    add("--held-out", type=int, default=32, help="rows")
    add("--seeds", type=int, default=3)
    add("--output", type=Path, default=Path("runs/benchmarks"), help="folder for the table")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.held_out, arguments.seeds - 1) < 1:
        parser.error("--steps and --held-out must be 1 or more, and a spread needs 2 or more --seeds.")
    return arguments


def batch_of(tokenizer: Any, rows: list[dict[str, str]]) -> Batch:
    tokens, labels = [], []
    for row in rows:
        question = tokenizer.encode(row["question"] + "\n")
        answer = [*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id]
        tokens.append(torch.tensor(question + answer))
        labels.append(torch.tensor([IGNORED] * len(question) + answer))
    batch = {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(x) for x in tokens], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }
    return on_device(batch, machine.device())


@torch.no_grad()
def held_out_loss(model: Any, batches: list[Batch]) -> float:
    model.eval()
    counts = [int((batch["labels"] != IGNORED).sum()) for batch in batches]
    totals = [count * float(model(**batch).loss) for count, batch in zip(counts, batches, strict=True)]
    return sum(totals) / sum(counts)


class Answers:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._tokenizer, self._steps = (
            transformers.AutoTokenizer.from_pretrained(arguments.model),
            arguments.steps,
        )
        rows = [json.loads(line) for line in arguments.data.read_bytes().splitlines() if line.strip()]
        self._rows = rows[: -arguments.held_out]
        self._held_out = [batch_of(self._tokenizer, [x]) for x in rows[-arguments.held_out :]]
        if len(self._rows) < arguments.steps * _ROWS:
            raise ValueError(
                f"{arguments.data} has too few rows. Give fewer --steps, or a smaller --held-out."
            )

    def teach(self, model: Any, optimizer: torch.optim.Optimizer, seed: int) -> None:
        """Trains on rows that the seed chooses, at a rate that falls to zero."""
        model.train()
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self._steps)
        order = torch.randperm(len(self._rows), generator=torch.Generator().manual_seed(seed))
        for chosen in order.split(_ROWS)[: self._steps]:
            batch = batch_of(self._tokenizer, [self._rows[number] for number in chosen])
            with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
                loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def held_out_loss(self, model: Any) -> float:
        return held_out_loss(model, self._held_out)
