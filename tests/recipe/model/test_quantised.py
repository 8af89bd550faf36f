"""A run on quantised weights is the run, not rewritten, on the values that those weights stand for."""

import importlib.util
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from liger_lightning.recipe.config import fsdp
from liger_lightning.recipe.ranks import Ranks
from tests.models import BEFORE_5
from tests.recipe.export.support import APART, assert_scores_as_trained, load, lora, peft, train
from tests.recipe.objectives import plain_loop
from tests.recipe.support import (
    EXPERTS,
    IN_ORDER,
    ONE_TRAINER,
    SHORT,
    SMOKE,
    auto_class,
    column,
    data,
    pretrained,
    rounded_copy,
    save_tiny_model,
    weights,
)

bnb = pytest.importorskip("bitsandbytes")
QLORA = ["model.load_in_4bit=true", lora(target_modules="all-linear")]


def load_packed(folder):
    model = load(folder)
    assert any(isinstance(layer, bnb.nn.Linear4bit) for layer in model.modules())
    return model.train()  # In eval mode, bitsandbytes computes in bf16 on some CPUs.


def assert_same_run(ours, theirs):
    for name in ("initial_eval_loss", "loss", "grad_norm", "eval_loss"):
        assert column(ours, name) == pytest.approx(column(theirs, name), rel=1e-5), name
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=1e-5)


# With an eps this large, Adam does not magnify the rounding of a gradient that is nearly zero.
STEADY = "optimizer.eps=1e-3"
PLAIN = [QLORA[1], STEADY, "algorithms.liger=false"]


def test_qlora_trains_and_exports_the_rounded_model(work, llama):
    run = train(work, llama, *QLORA, STEADY, f"trainer={ONE_TRAINER}")
    assert json.loads((run / "rewrite.json").read_text())["fused"]["block"] == 2
    assert "leave the block" not in work.out
    assert_same_run(run, train(work, rounded_copy(llama, work.path / "rounded"), *PLAIN))
    assert_scores_as_trained(run)
    assert all("lora_" in name for name in torch.load(run / "checkpoints/ba2.pt")["weights"])
    assert work.command("export", run, APART) == 0, work.err
    assert_scores_as_trained(run, "hf-ba2", load_packed)
    assert work.command("export", run, "model.load_in_4bit=false", "--output", "no") == 1
    assert "other frozen weights" in work.err and "load_in_4bit" in work.err


def test_a_checkpoint_that_is_already_4_bit(work, llama):
    stored = shutil.copytree(llama, work.path / "stored")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["lm_head", "o_proj"])
    packed = transformers.AutoModelForCausalLM.from_pretrained(
        llama, quantization_config=settings, device_map="cpu", dtype=torch.float32
    )
    packed.save_pretrained(stored)
    run = train(work, stored, QLORA[1], STEADY)
    rounded = rounded_copy(llama, work.path / "rounded", "fp4", nested=False, dense=["o_proj"])
    assert_same_run(run, train(work, rounded, *PLAIN))
    assert_scores_as_trained(run)
    assert work.command("export", run, APART) == 0, work.err
    assert not (run / "hf-ba2/base").exists()
    assert_scores_as_trained(run, "hf-ba2", load_packed)
    assert len(work.plan(*pretrained(stored), QLORA[1]).model.packed) == 12
    assert "4-bit checkpoint" in work.refusal(*pretrained(stored), command="check")


def test_weights_from_load_path_are_rounded_too(work):
    """GPT-2's layers hold their matrices transposed."""
    first = train(work, model := save_tiny_model(work.path / "gpt2", "gpt2"), "optimizer.lr=1e-3")
    run = train(
        work, model, *QLORA, STEADY, f"load_path={first}/checkpoints/ba2.pt", "load_weights_only=true"
    )
    assert_same_run(run, train(work, first / "hf", *QLORA, STEADY))
    assert_scores_as_trained(run)


@pytest.mark.parametrize(("packed", "trainer"), [(False, ONE_TRAINER), (True, "lightning")])
def test_a_run_with_dropout_resumes_as_if_unbroken(work, llama, packed, trainer):
    settings = [*pretrained(llama), *IN_ORDER, "optimizer.lr=1e-2", f"model.load_in_4bit={packed}"]
    settings += [f"trainer={trainer}", "global_train_batch_size=2", "max_seq_len=48", "autoresume=true"]
    dropping = [*settings, lora(target_modules="all-linear", lora_dropout=0.3)]
    straight = work.train(*dropping)
    work.train(*dropping, "max_duration=2ba", "callbacks.hf_checkpointer=false", run="resumed")
    resumed = work.train(*dropping, run="resumed")
    assert "Resuming after step 2" in work.out and "leave the block" not in work.out
    assert column(resumed, "loss") == column(straight, "loss")
    torch.testing.assert_close(weights(resumed), weights(straight), rtol=0, atol=0)
    if packed:
        steady = work.train(*settings, QLORA[1], "max_duration=1ba", "callbacks.hf_checkpointer=false")
        assert column(steady, "grad_norm")[0] != pytest.approx(column(straight, "grad_norm")[0], rel=1e-2)


def test_the_reference_of_a_preference_loss_is_the_rounded_model(work, llama):
    rows = work.write("pairs.jsonl", plain_loop.rows_for("dpo"))
    settings = [data(rows), *IN_ORDER, "optimizer.lr=1e-2", "objective.name=dpo", "global_train_batch_size=3"]
    settings += ["device_train_microbatch_size=3", "max_duration=2ba", "callbacks.hf_checkpointer=false"]
    plain = work.train(*pretrained(rounded_copy(llama, work.path / "rounded")), *settings, *PLAIN)
    for source in ("adapters_off", "copy"):
        run = work.train(*pretrained(llama), *settings, *QLORA, STEADY, f"objective.reference={source}")
        assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4), source


def test_what_4_bit_weights_cannot_do_is_refused_by_name(work, llama, monkeypatch):
    def refusal(*settings):
        return work.refusal(*pretrained(llama), *settings, command="check")

    assert "needs a `model.peft_config`" in refusal(QLORA[0])
    assert "init_lora_weights" in refusal(QLORA[0], lora(init_lora_weights="pissa"))
    other = shutil.copytree(llama, work.path / "other")
    config = json.loads((other / "config.json").read_text())
    work.write("other/config.json", json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    assert "quantised with gptq" in refusal(*pretrained(other))
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2, 2, torch.device("cpu")))
    monkeypatch.setattr(fsdp, "_runs_version_1", lambda ranks: True)
    assert "`model.load_in_4bit` does not go with FSDP1" in refusal(*QLORA, "fsdp_config.version=1")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *rest: None if x == "bitsandbytes" else find(x, *rest)
    )
    message = refusal(*QLORA)
    assert "needs `bitsandbytes`" in message and "pip install" in message and "[qlora]" in message


def test_check_says_that_experts_are_not_packed(work):
    model = save_tiny_model(work.path / "model", "qwen3_moe")
    assert work.command("check", SMOKE, *SHORT, *pretrained(model), QLORA[0], lora()) == 0
    assert ("so the experts" in work.out) != BEFORE_5


def _as_mxfp4(name, x):
    """Random codes and scales in the published layout, and their values by the format's definition."""
    experts, inputs, outputs = x.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    scales = torch.randint(119, 122, codes.shape[:-1])
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    values = (sizes * 2.0 ** (scales[..., None] - 127)).flatten(2).mT.contiguous()
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}, values


def _as_fp8(name, x):
    scale = x.abs().max() / 448
    codes = (x / scale).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scale}, codes.float() * scale


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
@pytest.mark.parametrize(("family", "method"), [("gpt_oss", "mxfp4"), ("mistral3", "fp8")])
def test_a_checkpoint_that_is_dequantised_as_it_loads(work, family, method):
    dense = save_tiny_model(work.path / "dense", family)
    stored, tensors = shutil.copytree(dense, work.path / "stored"), load_file(dense / "model.safetensors")
    quantised = dict(tensors)
    for name, x in tensors.items():
        if x.ndim == 3 if method == "mxfp4" else "language_model" in name and name.endswith("proj.weight"):
            parts, tensors[name] = (_as_mxfp4 if method == "mxfp4" else _as_fp8)(name, quantised.pop(name))
            quantised |= parts
    assert quantised.keys() != tensors.keys()
    for folder, content in ((dense, tensors), (stored, quantised)):
        save_file(content, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method}
    if method == "fp8":
        settings["weight_block_size"] = None
    config = json.loads((stored / "config.json").read_text())
    work.write("stored/config.json", json.dumps(config | {"quantization_config": settings}))

    adapters = lora(target_parameters=EXPERTS) if family == "gpt_oss" else lora()
    run = train(work, stored, adapters, STEADY)
    assert "are dequantised" in work.out
    assert_same_run(run, train(work, dense, adapters, STEADY, "algorithms.liger=false"))
    assert "quantization_config" not in (run / "hf/config.json").read_text()
    assert_scores_as_trained(run, load=auto_class(family).from_pretrained)
    assert work.command("export", run, APART) == 0, work.err
    assert float(re.search(r"model's by (\S+);", work.out)[1]) < 1e-5
    assert "dequantize=True" in (run / "hf-ba2/README.md").read_text()
    base = auto_class(family).from_pretrained(dense)
    assert_scores_as_trained(run, "hf-ba2", lambda folder: peft.PeftModel.from_pretrained(base, folder))
