"""The whole scripts of docs/lightning.md and docs/composer.md, run as the pages show them on a tiny model."""

import importlib
import re
import runpy
import subprocess
import sys

import pytest
import torch
import transformers

from tests.recipe.processes import finish, group
from tests.recipe.support import ONE_TRAINER, ROOT, SAMPLE, cpu_environment, read_jsonl, save_tiny_model

SHARDED = {"lightning": ["--devices", "2", "--sharding", "FULL_SHARD"], "composer": ["--shard"]}


@pytest.fixture(params=SHARDED)
def page(request, tmp_path, monkeypatch):
    """A page's name. The working folder holds its script, and a model whose head is tied, as SmolLM2's is."""
    pytest.importorskip(request.param)
    monkeypatch.chdir(tmp_path)
    text = (ROOT / f"docs/{request.param}.md").read_text()
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "argparse" in x]
    (tmp_path / "finetune.py").write_text(code)
    save_tiny_model(tmp_path / "model", "llama", tie_word_embeddings=True)
    return request.param


@torch.no_grad()
def held_out_loss(model):
    """The mean over the replies' tokens, a row at a time and with no code of ours."""
    tokenizer, terms = transformers.AutoTokenizer.from_pretrained("adapters"), []
    for row in read_jsonl(SAMPLE.with_name("validation.jsonl")):
        prompt, reply = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (f"<s>user\n{row['prompt']}</s>\nassistant\n", f"{row['response']}</s>")
        )
        logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        terms.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    return torch.cat(terms).mean().item()


def assert_saved_what_it_learned(printed):
    assert "2 of 2 layers ran as blocks" in printed and "the loss was fused" in printed
    assert "probed again" not in printed
    reported = float(re.search(r"held-out loss (\d+\.\d{4})", printed)[1])
    model = importlib.import_module("peft").AutoPeftModelForCausalLM.from_pretrained("adapters")
    assert held_out_loss(model) == pytest.approx(reported, abs=1e-4)  # It is printed with four decimals.
    with model.disable_adapter():
        assert held_out_loss(model) > reported + 0.02


# A new interpreter's imports are slow, so each stack takes one page.
@pytest.mark.parametrize("page", [ONE_TRAINER], indirect=True)
def test_in_one_process(page, tmp_path):
    command = [sys.executable, "finetune.py", "model", SAMPLE.parent]
    result = subprocess.run(command, env=cpu_environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_saved_what_it_learned(result.stdout + result.stderr)


def as_a_rank(*arguments):
    from torch.distributed.tensor import DTensor

    sys.argv = ["finetune.py", *arguments]
    names = runpy.run_path("finetune.py", run_name="__main__")
    model = names.get("module") or names["model"]
    assert any(isinstance(x, DTensor) and x.to_local().numel() < x.numel() for x in model.parameters())


def test_sharded_over_two_ranks(page, tmp_path):
    ranks = [own | {"LOCAL_WORLD_SIZE": "2", "NODE_RANK": "0"} for own in group(2)]
    assert_saved_what_it_learned(
        finish(tmp_path, ranks, as_a_rank, "model", str(SAMPLE.parent), *SHARDED[page])
    )
