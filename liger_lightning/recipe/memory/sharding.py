"""Chooses a recipe's sharding plan, from the memory that its largest microbatch takes."""

from dataclasses import replace

import torch

from ...distributed.plan import GIB, ShardingPlan, Workload, choose_plan
from ...distributed.unused_weights import may_leave_out
from ...distributed.workload import usable_memory
from ..errors import RecipeError
from ..model.placement import Placement
from . import peak


def allowed_memory(placement: Placement) -> float:
    """Returns the bytes that each rank may fill, by the smallest card."""
    config, ranks = placement.fsdp, placement.ranks
    given = config and config.memory_gib and config.memory_gib * GIB
    return given or min(ranks.on_all(lambda: usable_memory(ranks.device)))


def fits_sharded(step: peak.StepShape, has_objective: bool, memory: float) -> bool:
    """Returns whether the recipe's strategy has a plan that takes at most `memory`."""
    work = _workload(step, has_objective)
    plan = _plan(step, work, memory)
    return work.peak(plan) <= memory and not _mixes_dtypes(step, plan)


def choose_sharding(step: peak.StepShape, has_objective: bool) -> ShardingPlan:
    """Returns the same plan on every rank."""
    config, ranks = step.placement.fsdp, step.placement.ranks
    assert config
    work, memory = _workload(step, has_objective), allowed_memory(step.placement)
    plan = ranks.on_main(lambda: _plan(step, work, memory))
    if _mixes_dtypes(step, plan):
        raise RecipeError(
            "this torch cannot shard fp32 adapters beside `model.master_weights_dtype: bfloat16`, and they "
            "do not fit on every rank. Set it to float32, or lower `model.peft_config.r`."
        )
    if config.sharding_strategy == "AUTO" and not config.memory_gib and ranks.device.type != "cuda":
        return replace(plan, reason=f"{plan.reason}, if the cards have 80 GB (see `fsdp_config.memory_gib`)")
    return plan


def _plan(step: peak.StepShape, work: Workload, memory: float) -> ShardingPlan:
    config, ranks = step.placement.fsdp, step.placement.ranks
    assert config
    return choose_plan(config.sharding_strategy, work, memory, ranks.count, ranks.local_count)


def _mixes_dtypes(step: peak.StepShape, plan: ShardingPlan) -> bool:
    """Returns whether the plan puts two dtypes in a unit, on a torch that cannot do that."""
    has_two_dtypes = step.model.settings.peft_config is not None and step.model.settings.in_bf16
    return has_two_dtypes and plan.shards > 1 and not plan.replicates_trained and torch.__version__ < "2.8"


def _workload(step: peak.StepShape, has_objective: bool) -> Workload:
    config = step.placement.fsdp
    assert config
    sharded, is_version_2 = peak.ShardedStep(step), config.version != 1
    whole = peak.estimate(replace(step, placement=replace(step.placement, sharding=ShardingPlan(1)))).peak
    units = sharded.units
    return Workload(
        lambda plan: sharded.estimate(plan).peak if plan.shards > 1 else whole,
        len(units.layers),
        has_adapters=is_version_2 and units.has_adapters,
        has_frozen=units.has_frozen,
        may_defer=step.accumulates and not (units.has_adapters or may_leave_out(step.trainee)),
        # An objective reads the head's weight after the head's call, where FSDP cannot follow it.
        may_split_head=is_version_2 and units.head_module is not None and not has_objective,
    )
