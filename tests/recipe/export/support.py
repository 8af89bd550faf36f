"""Short runs to export, and scoring an export with plain transformers and peft."""

import json

import pytest
import torch
import transformers

from tests.recipe.support import IN_ORDER, UNEVEN, column, data, pretrained, tokenizer

peft = pytest.importorskip("peft")
ROWS = UNEVEN[::2]
APART = "callbacks.hf_checkpointer.adapters=apart"


def lora(**settings):
    if not settings.keys() <= vars(peft.LoraConfig()).keys():
        pytest.skip("needs a newer peft")
    return (
        f"model.peft_config={json.dumps({'r': 2, 'lora_alpha': 8, 'target_modules': ['v_proj']} | settings)}"
    )


def train(work, model, *settings):
    rows = work.write("rows.jsonl", ROWS)
    shape = ["max_duration=2ba", "global_train_batch_size=5", "device_train_microbatch_size=5"]
    shape += [
        f"eval_loader.dataset.hf_name={rows}",
        "eval_first=true",
        "eval_interval=2ba",
        "save_interval=2ba",
    ]
    return work.train(*pretrained(model), *IN_ORDER, "optimizer.lr=3e-2", data(rows), *shape, *settings)


def load(folder):
    is_apart = (folder / "adapter_config.json").exists()
    return (peft.AutoPeftModelForCausalLM if is_apart else transformers.AutoModelForCausalLM).from_pretrained(
        folder, dtype="auto"
    )


@torch.no_grad()
def assert_scores_as_trained(run, export="hf", load=load):
    model, encode, terms = load(run / export), tokenizer().encode, []
    for row in ROWS:
        prompt, response = encode(row["prompt"]), [*encode(row["response"], add_special_tokens=False), 1]
        logits = model(input_ids=torch.tensor([prompt + response], device=model.device)).logits.cpu()
        logits = logits[0, len(prompt) - 1 : -1]
        terms.append(torch.nn.functional.cross_entropy(logits, torch.tensor(response), reduction="none"))
    (before,), (after,) = column(run, "initial_eval_loss"), column(run, "eval_loss")
    assert abs(before - after) > 1e-2, "an untrained export would pass"
    assert torch.cat(terms).mean().item() == pytest.approx(after, rel=1e-5)
