"""`check`'s memory figure, against peaks that a GPU reached and sizes worked out on paper."""

import json

import pytest

from benchmarks.recipes import SHAPES
from benchmarks.workloads import PROJECTIONS, WORKLOADS
from liger_lightning import Report
from liger_lightning.recipe import memory
from tests.models import BEFORE_5
from tests.recipe.support import EXPERTS, SHIPPED, TOKENIZER, data, pretrained, save_tiny_model

# GiB allocated at the peak of `python -m benchmarks.steps`, on an H100 or H200, without graphs.
MEASURED = {"dense": 14.8, "mixed": 25.7, "sft": 25.7, "8k": 10.0, "32k": 13.5, "128k": 28.9}
MEASURED |= {"lora": 27.5, "dropout": 23.2, "long": 19.2, "qlora": 17.9, "qlora-32k": 9.5, "vlm": 18.9}
MEASURED |= {"moe": 32.7, "moe-sft": 32.7, "moe-30b": 62.4, "oss": 33.4, "qlora-128k": 20.1}
# The same where the layers were replayed as CUDA graphs, with their pool.
REPLAYED = {"small": 10.0, "chat": 19.0, "vlm": 19.9, "dropout": 23.7, "135m": 4.5, "0.5b": 11.8}
REPLAYED |= {"moe-30b": 63.6}

pytestmark = pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")


def full_rows(work, lengths):
    return data(work.write("rows.jsonl", [{"input_ids": [5] * n, "labels": [5] * n} for n in lengths]))


def as_recipe(work, workload):
    workload.config().save_pretrained("model")
    model = {"master_weights_dtype": "bfloat16" if workload.precision == "bf16" else "float32"}
    if workload.lora_rank:
        targets = {"target_modules": "all-linear"}
        if "vision_config" in workload.model:
            targets = {"target_modules": f".*language_model.*({'|'.join(PROJECTIONS)})"}
        if workload.lora_on_experts:
            targets = {"target_modules": PROJECTIONS[:4], "target_parameters": EXPERTS}
        model["peft_config"] = {"r": workload.lora_rank, "lora_dropout": workload.lora_dropout} | targets
    if workload.four_bit:
        model["load_in_4bit"] = bool(pytest.importorskip("bitsandbytes"))
    return [
        *(*pretrained("model"), f"model={json.dumps(model)}", "callbacks.hf_checkpointer=false"),
        full_rows(work, [length for step in workload.lengths() for length in step]),
        *(f"max_seq_len={workload.length}", "train_loader.dataset.shuffle=false", "max_duration=1ep"),
        f"global_train_batch_size={workload.rows * workload.micro_batches}",
        f"device_train_microbatch_size={workload.rows}",
        *("precision=amp_bf16", f"algorithms.liger.recompute={workload.recompute or 'cheap'}"),
    ]


@pytest.mark.parametrize("name", MEASURED)
def test_the_peak_is_within_a_tenth_of_the_measured(work, name):
    # Each workload was fused in full. Probing a large model takes seconds, so a tiny one gives the report.
    report, plan = memory.rewrite_report(work.plan()), work.plan(*as_recipe(work, WORKLOADS[name]))
    found = memory.estimate(plan, plan.batching.microbatch, report)
    assert found.peak / memory.GIB == pytest.approx(MEASURED[name], rel=0.1)
    # 32 layers' inputs and attention outputs, of 4,096 values a token in bf16.
    tokens = {"long": 2**15, "qlora-32k": 2**15, "qlora-128k": 2**17}.get(name, 0)
    assert found.host == 32 * 2 * tokens * 4096 * 2


@pytest.mark.parametrize("name", REPLAYED)
def test_the_peak_with_graphs_is_within_a_tenth_of_the_measured(work, name):
    report, plan = memory.rewrite_report(work.plan()), work.plan(*as_recipe(work, WORKLOADS[name]))
    found = memory.replayed_peak(plan, plan.batching.microbatch, report)
    assert found / memory.GIB == pytest.approx(REPLAYED[name], rel=0.1)


def test_accumulation_holds_no_second_gradient_of_the_head(work):
    report, plan = memory.rewrite_report(work.plan()), work.plan(*as_recipe(work, WORKLOADS["accum"]))
    assert memory.estimate(plan, 4, report).peak / memory.GIB == pytest.approx(24.2, rel=0.05)


def test_layers_of_half_blocks(work):
    """`python benchmarks/recipes.py --only gemma-4-lora global_train_batch_size=1` reached 16.9 GiB."""
    work.write("model/config.json", json.dumps(SHAPES["gemma-4-lora"]))
    local = ["model.pretrained_model_name_or_path=model", f"tokenizer.name={TOKENIZER}", "precision=amp_bf16"]
    local += [full_rows(work, [2048]), "callbacks.hf_checkpointer=false", "global_train_batch_size=1"]
    plan = work.plan(*local, recipe=SHIPPED / "gemma-4-lora.yaml")
    found = memory.estimate(plan, 1, Report({"unpad": 1, "loss": 1, "half_block": 30}))
    assert found.peak / memory.GIB == pytest.approx(16.9, rel=0.1)


def test_the_qlora_recipe_fits_16_gb(work):
    pytest.importorskip("bitsandbytes")
    WORKLOADS["qlora"].config().save_pretrained("model")
    local = ["model.pretrained_model_name_or_path=model", f"tokenizer.name={TOKENIZER}", "precision=amp_bf16"]
    local += [full_rows(work, [2048] * 8), "callbacks.hf_checkpointer=false"]
    plan = work.plan(*local, recipe=SHIPPED / "llama-3-8b-qlora.yaml")
    found = memory.estimate(plan, plan.batching.microbatch, memory.rewrite_report(work.plan()))
    # 6.98 billion weights at 4.127 bits, two matrices of 128,256 x 4,096 in bf16, and the adapters in fp32.
    assert found.weights == pytest.approx(6.98e9 * 4.127 / 8 + 4 * 128256 * 4096 + 4 * 42e6, rel=1e-3)
    assert found.peak < 0.8 * 16e9


def test_a_token_holds_activations_for_its_own_experts_only(work):
    model = [*pretrained(save_tiny_model(work.path / "model", "qwen3_moe")), full_rows(work, [50] * 8)]

    def held(*settings):
        plan = work.plan(*model, *settings)
        return memory.estimate(plan, 1, report).activations

    report = memory.rewrite_report(work.plan(*model))
    # Two residuals and the experts' input; q, k and v; attention's output; q and k before their norms;
    # and gate and up for each of two experts.
    values = 3 * 32 + (32 + 16 + 16) + 32 + (32 + 16) + 2 * 2 * 8
    assert held() == held("model.config_overrides.num_experts=64") == 2 * 50 * 4 * values
    assert held("model.config_overrides.num_experts_per_tok=3") == 2 * 50 * 4 * (values + 2 * 8)
    assert held("algorithms.liger.recompute=full") == 2 * 50 * 4 * 32


def test_auto_recomputes_what_the_card_lacks_room_for(work):
    plan = work.plan(*as_recipe(work, WORKLOADS["32k"]), "algorithms.liger.recompute=auto")
    report = memory.rewrite_report(work.plan())
    peaks = [memory.estimate(plan, 1, report, room * memory.GIB).peak / memory.GIB for room in (80, 24, 12)]
    assert 24 < peaks[0] < 80 and 18 < peaks[1] < 24 and peaks[2] < 12
    assert peaks[0] == memory.estimate(plan, 1, report).peak / memory.GIB


def test_the_pool_of_graphs_is_counted_beside_all_gradients(work):
    report, settings = memory.rewrite_report(work.plan()), as_recipe(work, WORKLOADS["sft"])
    plan = work.plan(*settings)
    eager = memory.estimate(plan, plan.batching.microbatch, report)
    held = eager.weights + eager.optimizer + eager.gradients + eager.activations
    assert eager.peak < held < memory.replayed_peak(plan, plan.batching.microbatch, report) < 1.1 * held
    for setting in ("algorithms.liger.graphs=false", "algorithms.liger.recompute=offload", "precision=fp32"):
        assert memory.replayed_peak(work.plan(*settings, setting), 1, report) is None


def test_padding_that_can_be_read_is_counted_and_not_fused(work):
    rows = full_rows(work, [50, 10] * 4)
    report = memory.rewrite_report(work.plan(rows))
    usual, kept = (
        memory.estimate(work.plan(rows, *more), 8, report).activations
        for more in ([], ["algorithms.liger.keep_logits=true"])
    )
    assert kept > usual * 50 / 30


def test_the_description_has_the_pool_and_the_padding(work):
    rows = full_rows(work, [50, 10] * 4)

    def described(*settings):
        plan = work.plan(rows, "precision=amp_bf16", "device_train_microbatch_size=2", *settings)
        return memory.describe(plan, memory.rewrite_report(plan))

    assert "CUDA graphs" in described() and "padding" not in described()
    assert "CUDA graphs" not in described("algorithms.liger.graphs=false")
    for setting in ("algorithms.liger.keep_logits=true", "algorithms.liger.unpad=false"):
        assert "with their padding" in described(setting) and "CUDA graphs" not in described(setting)
