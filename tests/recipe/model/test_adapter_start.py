"""Runs that start from exported adapters, against plain peft."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from liger_lightning.recipe.model import hub
from tests.models import BEFORE_5
from tests.recipe.export.support import APART, assert_scores_as_trained, load, lora, peft, train
from tests.recipe.support import column, data, pretrained, read_jsonl, save_tiny_model, weights

WEIGHTS = "adapter_model.safetensors"


def peft_export(base, folder, save_embedding_layers=False, **settings):
    """Saves adapters that change the model, as peft alone does: with no tokenizer."""
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad or (save_embedding_layers and "embed_tokens" in name):
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_our_adapters_go_on_from_the_loss_that_they_reached(work, kind):
    if kind == "qwen3_moe" and BEFORE_5:
        pytest.skip("needs transformers 5")
    settings = [lora(target_modules="all-linear"), APART]
    first = train(work, save_tiny_model(work.path / "base", kind), *settings)
    second = train(work, first / "hf", *settings)
    assert column(second, "initial_eval_loss") == pytest.approx(column(first, "eval_loss"), rel=1e-5)
    assert_scores_as_trained(second)
    stored = json.loads((second / "hf/adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == str(work.path / "base")


def test_a_changed_base_goes_on_into_the_next_export_and_no_other_is_taken(work, llama, monkeypatch):
    first = train(work, llama, lora(init_lora_weights="pissa"), APART)
    second = train(work, first / "hf", APART)
    assert column(second, "initial_eval_loss") == pytest.approx(column(first, "eval_loss"), rel=1e-5)
    adapters = f"model.pretrained_lora_id_or_path={first / 'hf'}"
    mend = work.refusal(*pretrained(llama), adapters, command="check").split()[-1]
    assert mend == f"model.pretrained_model_name_or_path={first / 'hf/base'}"
    assert work.command("check", second / "recipe.yaml", mend) == 0, work.err
    # An upload names no local base.
    config = json.loads((path := first / "hf/adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": None}))
    fetch = hub.fetch
    monkeypatch.setattr(
        hub, "fetch", lambda name, *rest: fetch(str(first / "hf") if name == "me/model" else name, *rest)
    )
    adapters = "model.pretrained_lora_id_or_path=me/model"
    assert "hf download me/model" in work.refusal(*pretrained(llama), adapters, command="check")
    shutil.rmtree(first)
    assert_scores_as_trained(second)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True, "modules_to_save": ["lm_head"]},
        {"use_rslora": True, "target_modules": ["q_proj"], "trainable_token_indices": [1, 5]},
        {"save_embedding_layers": True},
    ],
    ids=["dora", "tokens", "embeddings"],
)
def test_pefts_adapters_start_as_peft_loads_them_and_export_whole(work, llama, settings):
    folder = peft_export(llama, work.path / "theirs", **settings)
    run = train(work, folder, APART)
    rows = read_jsonl(work.path / "rows.jsonl")
    tokenizer, model, terms = transformers.AutoTokenizer.from_pretrained(llama), load(folder), []
    for row in rows:
        prompt, reply = (
            tokenizer.encode(row["prompt"]),
            tokenizer.encode(row["response"], add_special_tokens=False),
        )
        logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :]
        terms.append(torch.nn.functional.cross_entropy(logits, torch.tensor([*reply, 1]), reduction="none"))
    assert column(run, "initial_eval_loss") == pytest.approx([torch.cat(terms).mean().item()], rel=1e-5)
    assert_scores_as_trained(run)


def test_a_continued_run_resumes_and_exports_its_checkpoint(work, llama):
    folder = peft_export(llama, work.path / "theirs")
    whole = train(work, folder, "save_interval=1ba")
    assert_scores_as_trained(whole)
    stopped = shutil.copytree(whole, work.path / "stopped", ignore=shutil.ignore_patterns("hf", "ba2.pt"))
    shutil.copy(stopped / "recipe.yaml", "again.yaml")
    assert work.command("train", "again.yaml", f"run_dir={stopped}", "autoresume=true") == 0, work.err
    assert "Resuming after step 1" in work.out
    assert work.command("export", whole, "--step", "2") == 0, work.err
    torch.testing.assert_close(weights(stopped), weights(whole))
    torch.testing.assert_close(weights(whole, "hf-ba2"), weights(whole))


def test_the_reference_of_dpo_is_the_model_with_its_adapters(work, llama):
    rows = work.write("pairs.jsonl", [{"prompt": "Hi", "chosen": " yes", "rejected": " no, never"}])
    folder = peft_export(llama, work.path / "theirs")
    run = work.train(*pretrained(folder), data(rows), "objective.name=dpo", "max_duration=1ba")
    assert column(run, "loss") == pytest.approx([0.693147], abs=1e-5)


def test_adapters_that_do_not_fit_are_refused_before_training(work, llama):
    folder = peft_export(llama, work.path / "run/hf")
    config, tensors = json.loads((folder / "adapter_config.json").read_text()), load_file(folder / WEIGHTS)

    def refusal(*overrides, **changes):
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        return work.refusal(*pretrained(folder), *overrides, command="check")

    assert "`r: 2`" in refusal("model.peft_config.r=8")
    assert "Only LoRA" in refusal(peft_type="IA3")
    assert "megatron_config" in refusal(megatron_config={"a": 1})
    assert "it lacks" in refusal(target_modules=["q_proj", "v_proj", "k_proj"])
    assert "the model has no" in refusal(target_modules=["q_proj"])
    assert "there and" in refusal(r=4)
    assert "which is not here" in refusal(base_model_name_or_path=str(work.path / "gone"))
    # The advice of that message, with the file that older versions of peft wrote.
    torch.save({name: x.clone() for name, x in tensors.items()}, folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    both = [*pretrained(llama), f"model.pretrained_lora_id_or_path={folder}"]
    assert work.command("check", "smoke.yaml", "trainer=lightning", *both) == 0, work.err
    save_file({}, folder / WEIGHTS)
    assert "it lacks" in work.refusal(*both, command="check")


def test_a_run_does_not_replace_the_adapters_that_it_starts_from(work, llama):
    first = train(work, llama, lora(), APART)
    message = work.refusal(*pretrained(first / "hf"), f"run_dir={first}", "save_overwrite=true")
    assert "would delete it" in message and (first / "hf" / WEIGHTS).exists()
