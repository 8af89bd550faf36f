"""Adapters from `load_path` land on the frozen weights that they were trained on."""

import pytest

from tests.recipe.support import column, pretrained

LORA = "model.peft_config={r: 2, target_modules: [q_proj]}"
STEP = ["max_duration=1ba", "save_interval=1ba", "eval_loader.dataset.hf_name=data/validation.jsonl"]


def weights_of(run):
    return [f"load_path={run}/checkpoints/ba1.pt", "load_weights_only=true"]


def test_adapters_bring_the_finetune_under_them_or_are_refused(work, llama):
    settings = [*pretrained(llama), *STEP]
    whole = work.train(*settings, "optimizer.lr=1e-4")
    second = work.train(*settings, LORA, *weights_of(whole))
    third = work.train(*settings, LORA, *weights_of(second))
    fourth = work.train(*settings, LORA, *weights_of(third))
    for earlier, later in ((second, third), (third, fourth)):
        assert column(later, "initial_eval_loss") == pytest.approx(column(earlier, "eval_loss"), abs=1e-6)
    over_the_base = [f"run_dir={whole}", "save_overwrite=true"]
    assert "would delete" in work.refusal(*settings, LORA, *weights_of(second), *over_the_base)
    (whole / "checkpoints/ba1.pt").unlink()
    message = work.refusal(*settings, LORA, *weights_of(second))
    assert "other frozen weights" in message and f"{whole}/checkpoints/ba1.pt" in message
    work.train(*settings, *pretrained(whole / "hf"), LORA, *weights_of(second))


def test_adapters_are_refused_on_another_base_under_any_objective(work):
    first = work.train(*STEP, LORA)
    pairs = work.write("pairs.jsonl", [{"prompt": "Pier?", "chosen": " Open.", "rejected": " No."}])
    settings = [LORA, *weights_of(first), "objective.name=orpo", f"train_loader.dataset.hf_name={pairs}"]
    assert "came from `seed: 17`" in work.refusal(*settings, "seed=1")
    work.train(*settings, "max_duration=1ba")


@pytest.mark.parametrize("rounding", ["model.master_weights_dtype=bfloat16", "model.load_in_4bit=true"])
def test_the_same_base_may_be_rounded_otherwise(work, llama, rounding):
    if "4bit" in rounding:
        pytest.importorskip("bitsandbytes")
    settings = [*pretrained(llama), *STEP, LORA, "callbacks.hf_checkpointer=false"]
    first = work.train(*settings)
    second = work.train(*settings, rounding, *weights_of(first))
    third = work.train(*settings, *weights_of(second))
    assert column(third, "initial_eval_loss") == pytest.approx(column(second, "eval_loss"), abs=0.05)


def test_adapters_are_not_loaded_at_another_scale(work):
    settings = [*STEP, LORA, "callbacks.hf_checkpointer=false"]
    load = weights_of(work.train(*settings))
    for key, value in (("lora_alpha", 64), ("use_rslora", "true"), ("alpha_pattern", "{q_proj: 1}")):
        message = work.refusal(*settings, *load, f"model.peft_config.{key}={value}")
        assert f"were trained with `model.peft_config.{key}:" in message
    assert "`model.peft_config.lora_alpha: 8`" in work.refusal(
        *settings, load[0], "model.peft_config.lora_alpha=1"
    )
    work.train(*settings, *load, "model.peft_config.lora_alpha=8", "model.peft_config.lora_dropout=0.1")
