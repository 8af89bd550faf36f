"""`check` counts the optimizer's options, and the settings that it advises do fit."""

import re
import shlex

import pytest
import torch
import transformers

from liger_lightning import Report
from liger_lightning.recipe import memory
from liger_lightning.recipe.memory import advice
from liger_lightning.recipe.ranks import Ranks
from tests.recipe.support import SHORT, SMOKE, TOKENIZER, data, pretrained
from tests.recipe.test_memory import full_rows

FUSED = Report({"unpad": 1, "loss": 1, "block": 4})
EMBEDDING, LAYER, NORMS = 4096 * 1024, 4 * 1024**2 + 3 * 1024 * 4096, 9 * 1024
WEIGHTS = 2 * EMBEDDING + 4 * LAYER + NORMS


@pytest.fixture
def settings(work, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
    transformers.LlamaConfig(vocab_size=4096, **sizes).save_pretrained("model")
    for module in (memory, advice):
        monkeypatch.setattr(module, "rewrite_report", lambda plan: None if plan.liger is None else FUSED)
    return [
        *(*pretrained("model"), f"tokenizer.name={TOKENIZER}", "callbacks.hf_checkpointer=false"),
        *(full_rows(work, [256] * 4), "max_seq_len=256", "precision=amp_bf16", "max_duration=1ep"),
        *("global_train_batch_size=4", "device_train_microbatch_size=4", "algorithms.liger.recompute=cheap"),
    ]


def test_sizes_worked_out_on_paper(work, settings):
    def estimate(*more):
        return memory.estimate(work.plan(*settings, "algorithms.gradient_clipping=false", *more), 4, FUSED)

    usual, packed = estimate(), estimate("optimizer.state_bits=8")
    assert (usual.optimizer, packed.optimizer) == (8 * WEIGHTS, 2.0625 * WEIGHTS)
    assert usual.peak - packed.peak == usual.optimizer - packed.optimizer
    assert estimate("optimizer.name=muon").optimizer == 8 * WEIGHTS - 4 * 4 * LAYER
    early = estimate("optimizer.in_backward=true", "algorithms.liger.recompute=full")
    assert early.gradients == 4 * (LAYER + 2048) + 4 * WEIGHTS // 64
    assert 12 * WEIGHTS + early.gradients < early.peak < 15 * WEIGHTS
    frozen = estimate("optimizer.disable_grad=[embed, 'layers.[012]']")
    assert frozen.gradients == 4 * (EMBEDDING + LAYER + 3 * 1024) == frozen.optimizer / 2
    assert frozen.weights == usual.weights and frozen.activations == usual.activations / 4


@pytest.mark.parametrize(
    ("bytes_a_weight", "last_resort", "given"),
    [
        (12, "optimizer.state_bits", ["algorithms.liger=false"]),
        (9, "model.master_weights_dtype", ["algorithms.liger=true"]),
        (5.6, "optimizer.in_backward", []),
        (4, "model.peft_config.r", ["optimizer.disable_grad=norm"]),
        (2, "fsdp_config.cpu_offload", []),
        (1.4, "model.load_in_4bit", []),
    ],
)
def test_the_advice_fits_and_goes_no_further_than_it_must(
    work, settings, monkeypatch, bytes_a_weight, last_resort, given
):
    pytest.importorskip("bitsandbytes")
    room = bytes_a_weight * WEIGHTS
    monkeypatch.setattr(advice, "_rooms", lambda plan: {"the card": room})
    assert work.command("check", SMOKE, *SHORT, *settings, *given) == 0, work.err
    advised = shlex.split(re.search("does not fit the card .* with: (.*)", work.out)[1])
    costs = ["algorithms.liger.recompute", "optimizer.state_bits", "model.master_weights_dtype"]
    costs += ["optimizer.in_backward", "model.peft_config.r", "fsdp_config.cpu_offload", "model.load_in_4bit"]
    assert [key for key in costs if any(x.startswith(f"{key}=") for x in advised)][-1] == last_resort
    plan = work.plan(*settings, *given, *advised)
    assert memory.estimate(plan, plan.batching.microbatch, FUSED).peak <= room


def follow_the_advice(work, settings, share):
    """Returns the advice for a card that has this share of the recipe's peak, and checks what it promises."""
    plan = work.plan(*settings)
    room = share * memory.estimate(plan, plan.batching.microbatch, FUSED).peak
    if plan.placement.is_sharded:
        plan = work.plan(*(settings := [*settings, f"fsdp_config.memory_gib={room / memory.GIB}"]))
    overrides, promised = advice._Search(plan, None if plan.liger is None else FUSED).cheapest(room)
    plan = work.plan(*settings, *(f"{key}={value}" for key, value in overrides.items()))
    assert memory.estimate(plan, plan.batching.microbatch, FUSED, room).peak == promised <= room
    return overrides


PAIRS = [{"prompt": "a", "chosen": "b " * 9, "rejected": "c"}] * 4
RAGGED = [{"prompt": "a", "response": "b " * length} for length in (9, 90)] * 2


@pytest.mark.parametrize(
    ("rows", "given", "share", "advised"),
    [
        (PAIRS, ["objective.name=dpo"], 0.52, "model.master_weights_dtype"),
        (PAIRS, ["objective.name=dpo"], 0.15, "objective.reference"),
        (RAGGED, ["algorithms.liger=false"], 0.8, "algorithms.liger"),
        (RAGGED, ["optimizer.betas=[0.99, 0.95]"], 0.42, "optimizer.in_backward"),
        (RAGGED, ["fsdp_config.sharding_strategy=FULL_SHARD"], 0.3, "model.peft_config.r"),
    ],
    ids=[
        "a reference's dtype",
        "no reference",
        "padding",
        "betas that 8 bits cannot take",
        "another sharding",
    ],
)
def test_the_advice_allows_for_all_that_its_settings_change(
    work, settings, monkeypatch, rows, given, share, advised
):
    ranks = 2 if "fsdp" in given[0] else 1
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, ranks, ranks, torch.device("cpu")))
    settings += [data(work.write("own.jsonl", rows)), *given]
    assert advised in follow_the_advice(work, settings, share)


def test_sharded_weights_are_quantised_as_a_last_resort(work, settings, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 2, 2, torch.device("cpu")))
    settings += ["fsdp_config.sharding_strategy=FULL_SHARD", "device_train_microbatch_size=1"]
    settings += [
        "model.peft_config={r: 2}",
        "model.master_weights_dtype=bf16",
        "algorithms.liger.recompute=offload",
    ]
    room = memory.estimate(work.plan(*settings, "model.load_in_4bit=true"), 1, FUSED).peak
    monkeypatch.setattr(advice, "_rooms", lambda plan: {"the card": room})
    (line,) = advice.advise(work.plan(*settings), FUSED)
    assert line.endswith("with: model.load_in_4bit=true")


def test_long_rows_need_only_settings_that_keep_the_result(work, settings, monkeypatch):
    plan = work.plan(*settings, full_rows(work, [2048] * 4), "max_seq_len=2048")
    usual, half = (memory.estimate(plan, size, FUSED).peak for size in (4, 1))
    monkeypatch.setattr(advice, "_rooms", lambda plan: {"ample": usual, "small": usual - 1, "tiny": half - 1})
    small, tiny = (line.partition("with: ")[2] for line in advice.advise(plan, FUSED))
    assert small == "device_train_microbatch_size=2"
    assert tiny == "algorithms.liger.recompute=mlp device_train_microbatch_size=1"


def test_without_a_gpu_it_speaks_of_the_usual_cards_that_are_too_small(work, settings, monkeypatch):
    monkeypatch.setattr(advice, "_USUAL_CARDS", (80, 0.01))
    (line,) = advice.advise(work.plan(*settings), FUSED)
    assert "does not fit a card of 0.01 GB" in line and "with any settings" in line


@pytest.mark.parametrize("ranks", [1, 2])
def test_by_default_it_says_where_it_will_recompute(work, settings, monkeypatch, ranks):
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, ranks, ranks, torch.device("cpu")))
    long = [full_rows(work, [2048] * 8), "max_seq_len=2048", f"global_train_batch_size={4 * ranks}"]
    plan = work.plan(*settings[:-1], *long, "fsdp_config.sharding_strategy=FULL_SHARD")
    usual = memory.estimate(plan, 4, FUSED).peak
    monkeypatch.setattr(advice, "_rooms", lambda plan: {"an ample card": usual, "a small card": 0.9 * usual})
    (line,) = advice.advise(plan, FUSED)
    assert line.startswith("  To fit a small card") and "it recomputes" in line


@pytest.mark.parametrize("strategy", [None, "FULL_SHARD", "AUTO"])
def test_the_automatic_microbatch_goes_by_tokens(work, settings, monkeypatch, strategy):
    """The room is that of four rows of 1,024 tokens. A step has twelve rows for each rank."""
    ranks = 2 if strategy else 1
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, ranks, ranks, torch.device("cpu")))
    settings += [f"global_train_batch_size={12 * ranks}", "max_seq_len=2048"]
    sharded = ["fsdp_config={sharding_strategy: FULL_SHARD, version: 2}"] if strategy else []
    room = 1.01 * memory.estimate(work.plan(*settings, *sharded, full_rows(work, [1024] * 24)), 4, FUSED).peak
    if strategy:
        settings += [f"fsdp_config={{sharding_strategy: {strategy}, memory_gib: {room / memory.GIB}}}"]
    else:
        monkeypatch.setattr(memory, "card_size", lambda _: room / memory.USABLE_SHARE)
    settings.append("device_train_microbatch_size=auto")
    chosen = [work.plan(*settings, full_rows(work, [n] * 24)).batching.microbatch for n in (2048, 1024, 256)]
    assert chosen == [2, 4, 12]
