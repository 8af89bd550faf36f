"""Chooses the least sharding that fits. It needs no model, device or process group."""

from collections.abc import Callable
from dataclasses import dataclass, replace

STRATEGIES = ("AUTO", "FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD")
GIB = 1 << 30


@dataclass(frozen=True)
class ShardingPlan:
    """Says what each rank holds, and when it fetches the rest.

    Attributes:
        shards: The ranks that share one copy of the sharded weights. With 1, nothing is sharded.
        kept_layers: This many of the last layers stay gathered from the forward pass to the backward pass.
        replicates_frozen: If any layer is kept, the frozen weights in kept layers and outside all layers
            are never sharded, unless gathering would round them.
        replicates_trained: Every rank holds the trained weights, as suits adapters, and DDP sums them.
        splits_head: An untied head is a unit of its own, so that its traffic overlaps with the layers.
        prefetch: How many layers are gathered ahead of the one at work.
        defers_sum: Sharded weights stay gathered, and their gradients whole, until a step's last microbatch.
        reason: Why the plan was chosen.
    """

    shards: int
    kept_layers: int = 0
    replicates_frozen: bool = False
    replicates_trained: bool = False
    splits_head: bool = False
    prefetch: int = 1
    defers_sum: bool = False
    reason: str = "it was given"

    def __post_init__(self) -> None:
        for name, least in (("shards", 1), ("kept_layers", 0), ("prefetch", 1)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"{name}={value!r} must be a whole number, and at least {least}.")

    def __str__(self) -> str:
        return f"{self.summary}: {self.reason}"

    @property
    def summary(self) -> str:
        if self.shards == 1:
            return "every rank holds the whole model, and gradients are summed once a step"
        parts = [f"sharded over {self.shards} ranks"]
        if self.replicates_trained:
            parts.append("trained weights replicated")
        if self.kept_layers:
            frozen = ", their frozen weights replicated" if self.replicates_frozen else ""
            parts.append(f"the last {self.kept_layers} of the layers kept gathered{frozen}")
        parts.append(f"prefetch {self.prefetch}")
        if self.defers_sum:
            parts.append("gradients summed once a step")
        return ", ".join(parts)


@dataclass(frozen=True)
class Workload:
    """This is what the planner knows of a model and its step.

    Attributes:
        peak: The memory model, which gives a rank's peak in bytes under a plan.
        layers: How many layers can be units.
        has_adapters: Whether something trains, though most of each layer is frozen.
        has_frozen: Whether some layer has frozen weights that can be replicated.
        may_defer: Whether steps have several microbatches, each of which reaches every trained weight.
        may_split_head: Whether the head can be a unit of its own.
    """

    peak: Callable[[ShardingPlan], float]
    layers: int
    has_adapters: bool = False
    has_frozen: bool = False
    may_defer: bool = False
    may_split_head: bool = False


def choose_plan(strategy: str, work: Workload, memory: float, ranks: int, node_ranks: int) -> ShardingPlan:
    """Returns the plan for one of `STRATEGIES`, where each rank may fill `memory` bytes."""
    if strategy == "AUTO":
        return _least_sharding(work, memory, ranks, node_ranks)
    shards = node_ranks if strategy == "HYBRID_SHARD" else ranks
    kept = work.layers if strategy == "SHARD_GRAD_OP" else 0
    plan = ShardingPlan(shards, kept, splits_head=work.may_split_head, reason=f"{strategy} was asked for")
    faster = replace(plan, replicates_trained=True, prefetch=2)
    return faster if work.has_adapters and work.peak(faster) <= memory else plan


def _least_sharding(work: Workload, memory: float, ranks: int, node_ranks: int) -> ShardingPlan:
    def fits(plan: ShardingPlan) -> bool:
        return work.peak(plan) <= memory

    def size(plan: ShardingPlan) -> str:
        return f"{work.peak(plan) / GIB:.3g} GiB"

    whole, budget = ShardingPlan(1), f"the {memory / GIB:.3g} GiB allowed"
    if ranks == 1 or fits(whole):
        return replace(whole, reason=f"that takes {size(whole)} of {budget}")
    # Links within a node are the fastest, so a copy of the model spans as few whole nodes as it can.
    steps = range(node_ranks, ranks, node_ranks) if node_ranks > 1 else ()
    lean = ShardingPlan(ranks, replicates_frozen=work.has_frozen, splits_head=work.may_split_head)
    options = [
        replace(lean, shards=shards, replicates_trained=work.has_adapters)
        for shards in (*steps, ranks)
        if ranks % shards == 0
    ]
    plan = next(filter(fits, (*options, lean)), None)
    if plan is None:
        return replace(lean, reason=f"nothing takes less, though {size(lean)} is over {budget}")
    # A second gather in flight pays where gathers take as long as the layers' work.
    if (work.has_adapters or plan.shards > node_ranks) and fits(deeper := replace(plan, prefetch=2)):
        plan = deeper
    # With every layer replicated as well as the adapters, nothing would be sharded.
    most = work.layers - 1 if plan.replicates_trained and plan.replicates_frozen else work.layers
    plan = next(filter(fits, (replace(plan, kept_layers=count) for count in range(most, -1, -1))))
    if work.may_defer and plan.kept_layers == work.layers and fits(later := replace(plan, defers_sum=True)):
        plan = later
    return replace(plan, reason=f"that takes {size(plan)} of {budget}, and the whole model {size(whole)}")
