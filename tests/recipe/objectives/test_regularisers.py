"""Scores that are compared or reported are exact: no dropout against a reference, no router loss held out."""

import json

import pytest
import torch
import transformers

from tests.recipe.objectives import plain_loop
from tests.recipe.objectives.plain_loop import SETTINGS, TEXT
from tests.recipe.support import TINY, column, data, pretrained, tokenizer

SHAPE = TINY["llama"] | {"num_key_value_heads": 2, "vocab_size": 512, "initializer_range": 0.2}
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
NOISY = {
    "gpt2": {"resid_pdrop": 0.3, "attn_pdrop": 0.3},
    "llama": {"attention_dropout": 0.3},
    "opt": {"dropout": 0.3, "layerdrop": 0.5, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {"hidden_dropout": 0.3, "attention_dropout": 0.3},
    "phimoe": MIXTURE | {"input_jitter_noise": 0.3, "router_jitter_noise": 0.3},
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
WITH_AUXILIARY_LOSS = {
    "mixtral": MIXTURE | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "jetmoe": MIXTURE | {"output_router_logits": True, "aux_loss_coef": 0.5, "kv_channels": 8},
    "bamba": MAMBA | {"z_loss_coefficient": 0.1},
}


def save(folder, family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | settings, bos_token_id=0, eos_token_id=1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", NOISY)
def test_the_policy_starts_with_the_references_scores(work, family):
    folder, rows = save(work.path / "model", family, NOISY[family]), work.write("a.jsonl", plain_loop.PAIRS)
    run = work.train(*SETTINGS, *pretrained(folder), data(rows), "objective.name=dpo", "max_duration=1ba")
    assert column(run, "chosen_reward") + column(run, "rejected_reward") == pytest.approx([0, 0], abs=1e-5)
    exported = json.loads((run / "hf/config.json").read_text())
    assert {name: exported[name] for name in NOISY[family]} == NOISY[family]


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_adapters_train_as_if_they_had_no_dropout(work, trainer, llama, name):
    rows = data(work.write("a.jsonl", plain_loop.rows_for(name)))
    arguments = [*SETTINGS, *pretrained(llama), rows, f"objective.name={name}", f"trainer={trainer}"]
    arguments += ["model.peft_config={r: 4, target_modules: all-linear}", "callbacks.hf_checkpointer=false"]
    plain, noisy = (work.train(*arguments, f"model.peft_config.lora_dropout={p}") for p in (0.0, 0.5))
    assert column(noisy, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5)
    assert "dropout is off" in work.out


@pytest.mark.parametrize("family", WITH_AUXILIARY_LOSS)
def test_the_held_out_loss_is_the_cross_entropy_alone(work, family):
    folder, rows = save(work.path / "model", family, WITH_AUXILIARY_LOSS[family]), work.write("a.jsonl", TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.arange(8)[None]
    if getattr(model(ids, labels=ids), "aux_loss", 0) is None:
        pytest.skip("In this transformers, the config does not turn on the family's auxiliary loss.")
    expected = -torch.cat([plain_loop.logprobs(model, *row.values()) for row in TEXT]).mean().item()
    arguments = [*pretrained(folder), data(rows), f"eval_loader.dataset.hf_name={rows}", "eval_first=true"]
    run = work.train(
        *arguments, "global_train_batch_size=9", "max_duration=1ba", "callbacks.hf_checkpointer=false"
    )
    assert column(run, "initial_eval_loss") == pytest.approx([expected], abs=1e-4)
    assert column(run, "loss")[0] > expected + 0.1  # Training still has the auxiliary loss.
