"""`sharding_strategy: AUTO` in recipes, at full size on the meta device."""

from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.workloads import WORKLOADS
from liger_lightning.recipe import memory
from liger_lightning.recipe.config.shipped import SHIPPED
from liger_lightning.recipe.ranks import Ranks
from tests.models import BEFORE_5
from tests.recipe.support import SHORT, SMOKE, TOKENIZER
from tests.recipe.test_memory import as_recipe, full_rows

pytestmark = pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
AUTO = ["fsdp_config.sharding_strategy=AUTO", "device_train_microbatch_size=1"]


@pytest.fixture
def eight_ranks(work, monkeypatch):
    report = memory.rewrite_report(work.plan())  # Probing a large model takes seconds.
    monkeypatch.setattr(memory, "rewrite_report", lambda plan: report)
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 8, 8, torch.device("cpu")))
    return report


def planned(work, report, recipe, *settings):
    WORKLOADS["lora"].config().save_pretrained("model")
    local = ["model.pretrained_model_name_or_path=model", f"tokenizer.name={TOKENIZER}", "precision=amp_bf16"]
    local += [full_rows(work, [2048] * 16), "callbacks.hf_checkpointer=false", "global_train_batch_size=16"]
    local += ["device_train_microbatch_size=2", "train_loader.dataset.packing_ratio=null"]
    plan = work.plan(*local, *settings, recipe=SHIPPED / recipe)
    return plan.placement.sharding, memory.estimate(plan, 2, report).peak / memory.GIB


def test_the_peak_follows_the_plan(work, eight_ranks):
    usual = ["fsdp_config.activation_checkpointing=false", "fsdp_config.mixed_precision=DEFAULT"]
    plan, peak = planned(work, eight_ranks, "llama-3-8b-fsdp.yaml", *usual)
    assert (plan.shards, plan.kept_layers) == (8, 32) and "80 GB" in plan.reason
    tight, less = planned(work, eight_ranks, "llama-3-8b-fsdp.yaml", *usual, "fsdp_config.memory_gib=33")
    # A layer has 218 million weights, gathered in bf16.
    assert 0 < tight.kept_layers < 32 and 33 - 0.41 < less <= 33
    assert peak - less == pytest.approx((32 - tight.kept_layers) * 0.406, abs=0.5)


@pytest.mark.parametrize(
    ("name", "strategy", "measured"),
    [
        ("fsdp", "AUTO", 40.2),
        ("fsdp-sft", "AUTO", 38.7),
        ("fsdp-chat", "AUTO", 19.1),
        ("fsdp-chat", "FULL_SHARD", 8.9),
    ],
)
def test_the_peak_is_within_a_tenth_of_a_simulated_ranks(work, eight_ranks, name, strategy, measured):
    """`python -m benchmarks.steps` gave these GiB on an H200. It replayed the replicated layers as graphs."""
    workload = WORKLOADS[name]
    settings = [*as_recipe(work, workload), f"global_train_batch_size={8 * workload.rows}"]
    settings += [full_rows(work, [length for step in workload.lengths() for length in 8 * step])]
    plan = work.plan(*settings, f"fsdp_config={{sharding_strategy: {strategy}, memory_gib: 119}}")
    eager = memory.estimate(plan, workload.rows, eight_ranks).peak
    found = (memory.replayed_peak(plan, workload.rows, eight_ranks) or eager) / memory.GIB
    print(f"{name}, {strategy}: {found:.1f} GiB, or {eager / memory.GIB:.1f} with no graphs")
    assert found == pytest.approx(measured, rel=0.1)


def test_frozen_weights_that_fit_are_not_sharded(work, eight_ranks):
    assert planned(work, eight_ranks, "llama-3-8b-lora.yaml", AUTO[0])[0].shards == 1
    plan, peak = planned(work, eight_ranks, "llama-3-8b-lora.yaml", AUTO[0], "fsdp_config.memory_gib=22")
    assert plan.shards == 8 and plan.replicates_trained and plan.replicates_frozen and peak <= 22


def test_check_prints_the_plan_and_the_reason(work, eight_ranks):
    assert work.command("check", SMOKE, *SHORT, *AUTO) == 0
    assert (
        "Sharding, with DDP: every rank holds the whole model" in work.out and "Why: that takes" in work.out
    )
    assert work.command("check", SMOKE, *SHORT, *AUTO, "fsdp_config.memory_gib=1e-6") == 0
    assert "with FSDP2: sharded over 8 ranks" in work.out and "Why: nothing takes less" in work.out
    assert "Set it to 2" in work.refusal(*AUTO, "fsdp_config.version=1", command="check")


def test_four_bit_weights_are_sharded_only_where_they_do_not_fit(work, eight_ranks):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained("model")
    local = ["model.pretrained_model_name_or_path=model", f"tokenizer.name={TOKENIZER}", "precision=amp_bf16"]
    local += [full_rows(work, [2048] * 16), "device_train_microbatch_size=1", "global_train_batch_size=16"]
    plan = work.plan(*local, "callbacks.hf_checkpointer=false", recipe=SHIPPED / "llama-3-70b-qlora.yaml")
    assert plan.placement.sharding.shards == 1

    plan.recipe.fsdp_config.memory_gib = 0.85 * 24e9 / memory.GIB
    plan.placement = replace(plan.placement, sharding=None)
    chosen = memory.fitted(plan).placement.sharding
    found = memory.estimate(plan, 1, eight_ranks)
    assert chosen.shards == 8 and chosen.replicates_trained and found.peak <= 0.85 * 24e9

    plan.placement = replace(plan.placement, sharding=replace(chosen, kept_layers=0))
    # An eighth of 68.45 billion half bytes and of two bf16 matrices. The scales and the adapters are whole.
    expected = (68.45e9 / 2 + 4 * 128256 * 8192) / 8 + 68.45e9 * 0.127 / 8 + 4 * 207.1e6
    assert memory.estimate(plan, 1, eight_ranks).weights == pytest.approx(expected, rel=2e-3)
