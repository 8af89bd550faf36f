"""Estimates one rank's peak of allocated memory under a sharding plan, from shapes alone."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from .four_bit import SHARDED_AS, PackedBytes, packed_sizes
from .layers import head_unit, text_units
from .plan import ShardingPlan

Packed = Mapping[nn.Parameter, PackedBytes]


class Precision(NamedTuple):
    """FSDP gathers weights and sums gradients in these dtypes. None means the weights' own."""

    gathered: torch.dtype | None = None
    summed: torch.dtype | None = None


class LayerActivations(NamedTuple):
    """These are the bytes that a layer keeps for its backward pass, and that it holds during that pass."""

    kept: float = 0
    working: float = 0


class _Bytes(NamedTuple):
    stored: int = 0
    gathered: int = 0
    summed: int = 0

    @classmethod
    def of(cls, weights: list[nn.Parameter], precision: Precision, packed: Packed) -> "_Bytes":
        def size(x: nn.Parameter, dtype: torch.dtype | None) -> int:
            return packed[x].values if x in packed else x.numel() * (dtype or x.dtype).itemsize

        dtypes = (None, precision.gathered, precision.summed or precision.gathered)
        return cls(*(sum(size(x, dtype) for x in weights) for dtype in dtypes))


def _never_sharded(frozen: list[nn.Parameter], packed: Packed) -> list[nn.Parameter]:
    """Returns the frozen weights that stay whole in a unit with 4-bit ones.

    torch 2.7 takes one dtype in a unit, so only the matrices of the dtype that weighs most are sharded.
    """
    if packed.keys().isdisjoint(frozen):
        return []
    sizes = {x: packed[x].values if x in packed else x.nbytes for x in frozen}
    dtypes = {x: SHARDED_AS if x in packed else x.dtype for x in frozen}
    totals = Counter[torch.dtype]()
    for x in frozen:
        totals[dtypes[x]] += sizes[x]
    most = totals.most_common(1)[0][0]
    return [x for x in frozen if x.ndim < 2 or dtypes[x] != most or sizes[x] % most.itemsize]


def may_widen_gradients(weights: list[nn.Parameter]) -> bool:
    """Returns whether a kept layer with these weights may make their gradients in the dtype of their sum.

    That takes more memory, which a plan that keeps layers has. Experts' gradients would need a cast.
    """
    return all(x.requires_grad and x.ndim <= 2 for x in weights)


class Unit:
    """Holds the weights of one layer, of the head, or of the rest, and says which a plan replicates."""

    def __init__(self, weights: Iterable[nn.Parameter], precision: Precision, packed: Packed) -> None:
        self.weights = list(weights)
        frozen = [x for x in self.weights if not x.requires_grad]
        self.whole = _never_sharded(frozen, packed)
        self.frozen = [x for x in frozen if x not in set(self.whole)]
        self.trained = [x for x in self.weights if x.requires_grad]
        self.frozen_bytes, self.trained_bytes, whole = (
            _Bytes.of(x, precision, packed) for x in (self.frozen, self.trained, self.whole)
        )
        self.whole_bytes = whole.stored + sum(packed[x].scales for x in frozen if x in packed)
        count = sum(2 * packed[x].values if x in packed else x.numel() for x in frozen)
        self.is_mostly_frozen = sum(x.numel() for x in self.trained) < count
        self.widens = may_widen_gradients(self.weights)
        # A weight that gathering rounds would compute in another dtype if it were replicated.
        self.is_rounded = any(precision.gathered not in (None, x.dtype) for x in self.frozen)

    def replicates(self, plan: ShardingPlan, is_kept: bool) -> tuple[bool, bool]:
        """Returns whether every rank holds the frozen weights, and whether it holds the trained ones."""
        if plan.shards == 1:
            return True, True
        frozen = plan.replicates_frozen and is_kept and not self.is_rounded
        return frozen, plan.replicates_trained

    def replicated(self, plan: ShardingPlan, is_kept: bool) -> list[nn.Parameter]:
        frozen, trained = self.replicates(plan, is_kept)
        # Beside replicated adapters, a norm's weight would cost FSDP as much Python as a matrix does.
        small = [x for x in self.frozen if x.ndim < 2] if trained and not self.is_rounded else []
        return self.whole + (self.frozen if frozen else small) + (self.trained if trained else [])


class _Share(NamedTuple):
    """These are the bytes that one unit takes on a rank."""

    weights: float
    trained: float  # Of this rank's part of the trained weights, and so of their gradients.
    buckets: int  # DDP's, which stay allocated, and hold the gradients of replicated weights.
    gathered: int
    fresh: int  # Of the gradients as the backward pass makes them.
    summed: int  # Of the buffer in which FSDP sums them.


def _share(unit: Unit, plan: ShardingPlan, is_kept: bool) -> _Share:
    frozen, trained = unit.frozen_bytes, unit.trained_bytes
    has_frozen, has_trained = unit.replicates(plan, is_kept)
    weights = unit.whole_bytes + frozen.stored / (1 if has_frozen else plan.shards)
    gathered = 0 if has_frozen else frozen.gathered
    if has_trained:
        return _Share(weights + trained.stored, trained.stored, trained.stored, gathered, trained.stored, 0)
    own = trained.stored / plan.shards
    return _Share(weights + own, own, 0, gathered + trained.gathered, trained.gathered, trained.summed)


class ModelUnits:
    """Divides a model's weights into the units that a plan speaks of.

    `packed` has the weights that will be held in 4 bits, if they are not yet.
    """

    def __init__(self, root: nn.Module, precision: Precision, packed: Packed | None = None) -> None:
        self.packed = packed = packed or packed_sizes(root)
        # A cast would destroy packed values, so such a model's weights are all gathered as they are.
        self.precision = precision = Precision() if packed else precision
        self.layers = {layer: Unit(layer.parameters(), precision, packed) for layer in text_units(root)}
        found = head_unit(root)
        self.head_module = found[0] if found else None
        self.backbone = found[1] if found else None
        self.head = Unit(self.head_module.parameters() if self.head_module else (), precision, packed)
        taken = {x for unit in (*self.layers.values(), self.head) for x in unit.weights}
        self.rest = Unit((x for x in root.parameters() if x not in taken), precision, packed)
        trained = {name: x for name, x in root.named_parameters() if x.requires_grad}
        # peft casts to and from its adapters. Any other weight needs the dtype that gathering would give it.
        is_free = all(
            ".lora_" in name or precision.gathered in (None, x.dtype) for name, x in trained.items()
        )
        is_mostly_frozen = all(unit.is_mostly_frozen for unit in self.layers.values())
        self.has_adapters = bool(trained) and is_free and is_mostly_frozen

    @property
    def has_frozen(self) -> bool:
        return any(unit.frozen and not unit.is_rounded for unit in self.layers.values())

    def with_kept(self, plan: ShardingPlan) -> list[tuple[Unit, bool]]:
        """Returns the layers, the head and the rest, each with whether the plan counts it as kept."""
        first = len(self.layers) - plan.kept_layers
        layers = [(unit, number >= first) for number, unit in enumerate(self.layers.values())]
        return [*layers, (self.head, plan.kept_layers > 0), (self.rest, plan.kept_layers > 0)]

    def replicated(self, plan: ShardingPlan) -> set[nn.Parameter]:
        return {x for unit, is_kept in self.with_kept(plan) for x in unit.replicated(plan, is_kept)}


class Footprint(NamedTuple):
    """These are the bytes that one rank holds."""

    weights: int
    gradients: int
    optimizer: int
    peak: int


@dataclass(frozen=True)
class StepMemory:
    """This is what a step needs beside the weights, in bytes.

    Attributes:
        layers: The activations of each layer.
        loss: What the loss holds beside those, with the head's gradient.
        states: How many values the optimizer keeps for each trained one.
        accumulates: Whether an earlier microbatch has left gradients.
    """

    layers: Mapping[nn.Module, LayerActivations]
    loss: float
    states: float = 2
    accumulates: bool = False


def footprint(model: ModelUnits, step: StepMemory, plan: ShardingPlan) -> Footprint:
    """Follows the backward pass from the loss to the embedding, and returns the most that it holds."""
    planned = model.with_kept(plan)
    *layers, head, rest = shares = [_share(unit, plan, is_kept) for unit, is_kept in planned]
    weights, gradients = sum(x.weights for x in shares), sum(x.trained for x in shares)
    held = weights + step.states * gradients + sum(x.buckets for x in shares)
    if plan.defers_sum:
        held += sum(x.summed for x in shares)
    elif step.accumulates:
        held += sum(x.trained for x in shares if x.summed)

    def new_shard(unit: _Share) -> float:
        return unit.trained if unit.summed and (plan.defers_sum or not step.accumulates) else 0

    kept = [x.gathered if is_kept else 0 for x, (_, is_kept) in zip(layers, planned, strict=False)]
    held += head.gathered + rest.gathered + sum(kept) + sum(x.kept for x in step.layers.values())
    # The layers that the backward pass needs first are fetched as it starts.
    waiting = [x.gathered - own for x, own in zip(layers, kept, strict=True)]
    ahead = sum([size for size in waiting if size][-plan.prefetch :])
    moments, in_flight = [held + ahead + step.loss], 0
    if plan.splits_head:
        held -= 0 if plan.defers_sum else head.gathered
        moments.append(held + ahead + head.fresh + head.summed)
        held, in_flight, head = held + new_shard(head), head.summed, _Share(0, 0, 0, 0, 0, 0)
    held += head.fresh
    for number, module in reversed(list(enumerate(model.layers))):
        layer, own = layers[number], step.layers.get(module, LayerActivations())
        ahead = sum([size for size in waiting[:number] if size][-plan.prefetch :])
        held -= own.kept
        # The last unit's buffer is freed only as this one's is made.
        made = max(layer.fresh, layer.summed) if kept[number] and model.layers[module].widens else layer.fresh
        moments.append(held + ahead + waiting[number] + own.working + made + in_flight)
        held -= 0 if plan.defers_sum else kept[number]
        moments.append(held + ahead + layer.fresh + layer.summed)
        held, in_flight = held + new_shard(layer), layer.summed or in_flight
    moments.append(held + rest.fresh + in_flight)
    held -= 0 if plan.defers_sum else head.gathered + rest.gathered
    moments.append(held + rest.fresh + head.summed + rest.summed)
    return Footprint(int(weights), int(gradients), int(step.states * gradients), int(max(moments)))
