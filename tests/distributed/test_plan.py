"""The planner and its memory model, on Llama-3-8B's shape and on seeded random workloads."""

import random
from functools import cache

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import liger_lightning
from liger_lightning import distributed
from liger_lightning.block.recompute import Recompute
from liger_lightning.distributed import Precision, ShardingPlan
from liger_lightning.distributed.footprint import ModelUnits, StepMemory, footprint
from liger_lightning.distributed.plan import GIB, Workload, choose_plan
from liger_lightning.distributed.workload import workload_of
from tests.models import batch, tiny

MIXED = Precision(torch.bfloat16, torch.float32)
WEIGHTS, LAYER, ADAPTERS = 8_030_261_248, 218_112_000, 41_943_040


@cache
def llama(lora):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        if lora:
            return peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


@cache
def workload(lora, accumulates=False):
    return workload_of(llama(lora), MIXED, 4096, Recompute.CHEAP, accumulates)


def auto(lora, gib, ranks=8, accumulates=False):
    return choose_plan("AUTO", workload(lora, accumulates), gib * GIB, ranks, 8)


def test_the_peak_is_near_the_one_measured_as_one_rank_of_eight():
    """An H200 held 27.7 GiB, for two rows of 2,048 tokens."""
    assert workload(False).peak(ShardingPlan(8)) / GIB == pytest.approx(27.7, rel=0.05)


def test_what_a_rank_holds_between_steps():
    def held(lora, plan):
        return footprint(ModelUnits(llama(lora), MIXED), StepMemory({}, 0), plan)[:3]

    assert held(False, ShardingPlan(8)) == (WEIGHTS // 2, WEIGHTS // 2, WEIGHTS)
    assert held(True, ShardingPlan(1)) == (2 * WEIGHTS + 4 * ADAPTERS, 4 * ADAPTERS, 8 * ADAPTERS)
    half = ShardingPlan(8, 16, replicates_frozen=True, replicates_trained=True)
    assert held(True, half)[0] == 2 * (WEIGHTS - 14 * LAYER) + 4 * ADAPTERS


def test_more_memory_buys_less_traffic():
    assert auto(True, 63).shards == 1
    partly = auto(True, 22)
    assert partly.replicates_trained and partly.replicates_frozen and 0 < partly.kept_layers < 32
    assert 0 < auto(False, 33).kept_layers < auto(False, 63).kept_layers == 32
    assert [auto(False, gib, accumulates=True).defers_sum for gib in (63, 119)] == [False, True]
    assert "27.5 GiB is over the 20 GiB" in auto(False, 20).reason


def test_a_copy_spans_as_few_nodes_as_it_can():
    assert [auto(False, gib, ranks=32).shards for gib in (63, 23, 19.8)] == [8, 16, 32]


@pytest.mark.parametrize("seed", range(50))
def test_the_plan_fits_whenever_any_does_and_keeps_all_that_it_can(seed):
    draw = random.Random(seed)
    layers, node, memory = draw.randint(1, 40), draw.choice([1, 2, 8]), draw.uniform(1, 150)
    ranks, has_adapters = node * draw.choice([2, 3, 4]), draw.random() < 0.5

    def peak(plan):
        extras = plan.kept_layers + plan.prefetch + 3 * plan.replicates_trained + 9 * plan.defers_sum
        return 140 / plan.shards + extras

    work = Workload(peak, layers, has_adapters, may_defer=not has_adapters)
    plan = choose_plan("AUTO", work, memory, ranks, node)
    assert ranks % plan.shards == 0 and (plan.shards == 1) == (memory >= 141)
    assert (peak(plan) <= memory) == (peak(ShardingPlan(ranks)) <= memory)
    assert plan.shards == 1 or plan.kept_layers == layers or peak(plan) + 1 > memory


def test_named_strategies_replicate_adapters_only_where_they_fit():
    roomy, tight = (choose_plan("FULL_SHARD", workload(True), gib * GIB, 8, 8) for gib in (63, 10))
    assert roomy.replicates_trained and not tight.replicates_trained
    assert not roomy.kept_layers and not roomy.replicates_frozen


@pytest.fixture
def one_of_eight():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding_strategy": "auto"}, "Use one of AUTO"),
        ({"sharding_strategy": ShardingPlan(3)}, "do not divide 8"),
        ({"tokens": 0}, "tokens=0"),
        ({"memory": 40}, "in bytes"),
        ({"ranks_per_node": 3}, "ranks_per_node=3"),
        ({"dtype": "bf16"}, "dtype='bf16'"),
        ({"recompute": "all"}, "recompute='all'"),
    ],
)
def test_bad_arguments_leave_the_model_alone(one_of_eight, options, message):
    model = tiny().cpu()
    before = list(model.parameters())
    with pytest.raises(ValueError, match=message):
        distributed.shard(model, **options)
    assert all(x is y for x, y in zip(before, model.parameters(), strict=True))


def test_replication_puts_no_hook_in_the_way_of_graphs(one_of_eight):
    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules="all-linear"))
    distributed.shard(model)
    report = liger_lightning.apply(model)
    model(**batch((5, 3))).loss.backward()
    assert report.ran["block"] == 2 and report.ran["loss"] == 1
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in list(model.modules())[1:])
