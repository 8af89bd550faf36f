"""Whether LoRA with dropout, and QLoRA, learn as much with the rewrite as under plain peft.

    python -m benchmarks.adapter_convergence --data gsm8k.jsonl

A pretrained model learns to answer the file's questions, and is scored on its last rows by plain peft. Runs
with one seed share their first adapters and their batches, but not their dropout masks. Exits with 1 if our
mean held-out loss is further from plain peft's than that one's best seed is from its worst.
"""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

import liger_lightning

from . import machine
from .answers import Answers, parse
from .processes import Result, Workers
from .reporting import publish, report_failure, table

KINDS = {"LoRA with dropout": False, "QLoRA with dropout": True}  # Whether the weights are 4-bit.


def _model(name: str, four_bit: bool, seed: int) -> Any:
    import peft

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    loading: dict[str, Any] = {"dtype": dtype, "device_map": machine.device()}
    if four_bit:
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **loading)
    torch.manual_seed(seed)
    adapters = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    return peft.get_peft_model(model, adapters).train()


def train(arguments: argparse.Namespace, four_bit: bool, is_ours: bool, seed: int) -> Result:
    answers, model = Answers(arguments), _model(arguments.model, four_bit, seed)
    result: Result = {"machine": machine.describe()}
    # bitsandbytes may repack its weights for good on a CPU in eval mode, so the first score is a copy's.
    if not (seed or is_ours):
        result["before"] = answers.held_out_loss(_model(arguments.model, four_bit, seed))
    report = liger_lightning.apply(model, strict=True) if is_ours else None
    adapters = [x for x in model.parameters() if x.requires_grad]
    answers.teach(model, torch.optim.AdamW(adapters, 1e-3, fused=True), seed)
    if report is not None and not report.ran.get("block"):
        raise RuntimeError(f"No layer ran as a block, so this compares nothing.\n{report}")
    liger_lightning.revert(model)
    return result | {"loss": answers.held_out_loss(model)}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argparse.ArgumentParser(description=__doc__), argv)
    rows, agrees = [], True
    with Workers(["transformers.models.llama.modeling_llama"], 3600) as workers:
        for kind, four_bit in KINDS.items():
            results: dict[bool, list[Result]] = {False: [], True: []}
            for is_ours, found in results.items():
                for seed in range(arguments.seeds):
                    found.append(result := workers.run(partial(train, arguments, four_bit, is_ours, seed)))
                    if "error" in result:
                        report_failure(kind, result)
                        return 1
                    print(kind, "ours" if is_ours else "peft", seed, f"{result['loss']:.4f}", flush=True)
            plain, ours = ([result["loss"] for result in found] for found in results.values())
            agrees &= abs(statistics.fmean(ours) - statistics.fmean(plain)) <= max(plain) - min(plain)
            cells = ([results[False][0]["before"]], plain, ours)
            rows.append([kind, *(", ".join(f"{loss:.4f}" for loss in losses) for losses in cells)])
    publish(
        arguments.output / "adapter_convergence.md",
        machine.caption(result["machine"]),
        table(["Held-out loss", "Before", "Plain peft, by seed", "Ours, by seed"], rows),
    )
    return int(not agrees)


if __name__ == "__main__":
    raise SystemExit(main())
