import json
import subprocess
import sys

import pytest
import torch
import transformers

from liger_lightning.recipe.run.training_run import TrainingRun
from tests.recipe.support import SHORT, SMOKE, cpu_environment, pretrained, save_tiny_model, weights

MPT = [
    "model=null",
    "model={name: mpt_causal_lm, d_model: 32, n_heads: 2, n_layers: 2, vocab_size: 512, no_bias: true}",
    "model.attn_config={alibi: true, attn_impl: triton}",
]
LORA = ["model.peft_config={peft_type: LORA, r: 4, target_modules: all-linear}"]
PLAIN_LOAD = """
import sys, torch, transformers
sys.modules["liger_lightning"] = None
for folder in sys.argv[1:]:
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    torch.save(model(torch.arange(20)[None]).logits, folder + "/logits.pt")
"""


def test_exports_give_the_trained_logits_without_this_package(work, llama, monkeypatch):
    end, trained = TrainingRun.end, {}

    def record(training):
        with torch.no_grad():
            trained[training.folder.path / "hf"] = training.model.eval()(
                input_ids=torch.arange(20)[None]
            ).logits
        end(training)

    monkeypatch.setattr(TrainingRun, "end", record)
    apart = "callbacks.hf_checkpointer.adapters=apart"
    runs = [
        work.train(*settings)
        for settings in ([], MPT, pretrained(llama) + LORA, [*pretrained(llama), *LORA, apart])
    ]
    assert all(name.startswith(("model.", "lm_head.")) and "lora" not in name for name in weights(runs[2]))
    assert (runs[3] / "hf/adapter_model.safetensors").exists()
    command = [sys.executable, "-c", PLAIN_LOAD, *map(str, trained)]
    subprocess.run(command, env=cpu_environment(work.path), check=True)
    for folder, logits in trained.items():
        torch.testing.assert_close(torch.load(folder / "logits.pt"), logits, atol=1e-5, rtol=1e-4)
    untrained = transformers.AutoModelForCausalLM.from_pretrained(llama)(torch.arange(20)[None]).logits
    assert (trained[runs[2] / "hf"] - untrained).abs().max() > 1e-2


def test_bf16_checkpoints_train_on_fp32_weights_and_export_as_asked(work, llama):
    transformers.AutoModelForCausalLM.from_pretrained(llama).bfloat16().save_pretrained("half")
    assert {value.dtype for value in weights(work.train(*pretrained("half"))).values()} == {torch.float32}
    run = work.train("callbacks.hf_checkpointer.precision=bfloat16")
    assert {value.dtype for value in weights(run).values()} == {torch.bfloat16}
    assert not (work.train("callbacks.hf_checkpointer=false") / "hf").exists()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.no_bias=false", "no_bias: false"),
        ("model.no_bias=null", "no_bias: false"),
        ("model.attn_config.alibi=null", "alibi: false"),
        ("model.learned_pos_emb=true", "learned_pos_emb: true"),
        ("model.attn_config.qk_ln=true", "qk_ln: true"),
        ("model.expansion_ratio=2", "expansion_ratio: 2"),
        ("model.attn_config.alibi_bias_max=16", "alibi_bias_max: 16"),
        ("model.resid_pdrop=0.1", "resid_pdrop: 0.1"),
        ("model.ffn_config.ffn_type=mptglu", "mptglu"),
        ("model.attn_config.alibl=true", "attn_config.alibi`?"),
        ("model.d_modle=8", "model.d_model`?"),
        ("model.pretrained=true", "no weights are named"),
    ],
)
def test_an_mpt_that_transformers_cannot_build_is_refused_by_name(work, override, named):
    assert named in work.refusal(*MPT, override)


def test_a_pretrained_mpt_loads_its_weights_and_its_stored_config_is_checked(work):
    folder = save_tiny_model(work.path / "mpt", "mpt")
    settings = [*pretrained(folder), "model.name=mpt_causal_lm", "scheduler.t_warmup=1ba", "max_duration=1ba"]
    stored = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    for name, value in weights(work.train(*settings, "seed=5")).items():  # The one step has a rate of 0.
        assert torch.equal(value, stored[name])
    config = json.loads((folder / "config.json").read_text())
    config["attn_config"]["qk_ln"] = True
    work.write("mpt/config.json", json.dumps(config))
    assert "qk_ln" in work.refusal(*pretrained(folder))


def test_weights_are_never_silently_random(work, llama):
    assert "would be random" in work.refusal(*pretrained(llama), "model.config_overrides.num_hidden_layers=3")


@pytest.mark.parametrize(
    ("kind", "named"), [("t5", "encoder-decoder"), ("bert", "encoder"), ("lama", "lama")]
)
def test_other_kinds_of_model_are_refused(work, kind, named):
    assert named in work.refusal("model=null", f"model.config_overrides.model_type={kind}")


def test_strict_fails_before_the_weights_are_read(work):
    folder = save_tiny_model(work.path / "gpt2", "gpt2")
    (folder / "model.safetensors").unlink()
    assert "liger.strict=true" in work.refusal(
        *pretrained(folder), "model.config_overrides.activation_function=relu", "algorithms.liger.strict=true"
    )


def test_config_overrides_take_effect(work, llama):
    config = work.plan(
        *pretrained(llama), "model.config_overrides={rope_theta: 123.0, rms_norm_eps: 0.5}"
    ).config
    assert config.rms_norm_eps == 0.5
    assert (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"] == 123


def test_remote_code_runs_only_when_trusted(work, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(work.path / "modules"))
    folder = save_tiny_model(work.path / "custom", "llama")
    config = json.loads((folder / "config.json").read_text())
    names = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    work.write("custom/config.json", json.dumps(config | {"model_type": "own", "auto_map": names}))
    code = [
        "import pathlib\nimport transformers",
        f"pathlib.Path({str(work.path / 'ran')!r}).touch()",
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'",
        "class OwnModel(transformers.LlamaForCausalLM): config_class = OwnConfig",
    ]
    work.write("custom/own.py", "\n".join(code))
    assert "trust_remote_code: true" in work.refusal(*pretrained(folder))
    assert not (work.path / "ran").exists()
    work.train(*pretrained(folder), "model.trust_remote_code=true")
    assert (work.path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "asked", "runs"), [("llama", "eager", "eager"), ("gemma2", "null", "eager")]
)
def test_attention_is_the_one_asked_for_and_keeps_a_soft_cap(work, kind, asked, runs):
    plan = work.plan(f"model.config_overrides.model_type={kind}", f"model.attn_implementation={asked}")
    assert plan.model.build(torch.device("meta")).config._attn_implementation == runs


def test_an_attention_that_cannot_run_is_named(work):
    assert "attn_implementation" in work.refusal("model.attn_implementation=fastest", command="check")
    assert work.command("check", SMOKE, *SHORT, "model.attn_implementation=flash_attention_2") == 0
    assert "needs a GPU and flash-attn" in work.out


def test_numbers_and_flags_that_arrive_as_text_are_read(work, monkeypatch):
    monkeypatch.setenv("RANK_OF_LORA", "3")
    plan = work.plan(
        "model.peft_config={target_modules: [q_proj], r: '${oc.env:RANK_OF_LORA}', use_dora: 'false'}",
        "model.config_overrides={vocab_size: '512', tie_word_embeddings: 'false', rms_norm_eps: '1e-3'}",
    )
    adapters, config = plan.skeleton.active_peft_config, plan.config
    assert (adapters.r, adapters.use_dora) == (3, False)
    assert (config.vocab_size, config.tie_word_embeddings, config.rms_norm_eps) == (512, False, 1e-3)
