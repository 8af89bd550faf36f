"""This module recognises and fuses the experts that a router chooses among, and peft's adapters on them."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import children_of, parameters_of, whole_shape
from ..._compat.transformers import group_experts_as
from ...ops._activation import KINDS
from ...ops._experts import ExpertActivation, Matrices, experts
from ..core.declined import Declined
from ..core.hooks import can_bypass
from ..core.patch import is_plain, parameter
from ..probing import stand_in
from ..probing.fingerprint import class_verdict, forget_changed_classes, verdict
from ..probing.probe import agrees, observe, observe_module, sample
from .leaf import HiddenShapes, LeafForm, LeafKind
from .linear.readers import active_adapter

_HIDDEN, _INNER, _TOKENS, _RANK = stand_in.WIDTH, 7, 5, 2
# For each adapted weight's name, this has what makes the adapter's factors from the number of experts.
_Adapters = dict[str, Callable[[int], tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class FusedExperts(LeafForm):
    """It runs experts that are MLPs of one form, whose matrices are stacked in two weights."""

    weights: tuple[str, str]  # These are up, which may make the gate too, and down.
    biases: tuple[str | None, str | None]
    transposed: bool  # Each matrix is (inputs, outputs).
    gate: ExpertActivation
    why_not_served = "experts that are quantised, sharded apart, hooked or doubly adapted run their own code."

    def __call__(self, module: nn.Module, backend: str, /, *args: Any, **kwargs: Any) -> object:
        forget_changed_classes()
        found = _adapters(module)
        if found is None:
            return NotImplemented
        base, adapters = found
        if kwargs:
            names = _parameter_names(base)
            if kwargs.keys() != set(names[len(args) :]):
                return NotImplemented
            args = (*args, *(kwargs[name] for name in names[len(args) :]))
        if len(args) != 3 or not all(map(is_plain, args)) or not all(map(can_bypass, base.children())):
            return NotImplemented
        x, index, weights = args
        up, down = (
            self._matrices(base, *names, adapters) for names in zip(self.weights, self.biases, strict=True)
        )
        fits = (
            x.ndim == index.ndim == 2
            and index.shape == weights.shape
            and adapters.keys() <= set(self.weights)
        )
        if up is None or down is None or not fits:
            return NotImplemented
        if x.dtype != up.weight.dtype and not torch.is_autocast_enabled(x.device.type):
            return NotImplemented
        return experts(x, index, weights, up, down, self.gate, backend)

    def _matrices(
        self, base: nn.Module, name: str, bias_name: str | None, adapters: _Adapters
    ) -> Matrices | None:
        weight, bias = parameter(base, name), None if bias_name is None else parameter(base, bias_name)
        if not (is_plain(weight) and weight.is_floating_point() and weight.ndim == 3):
            return None
        if name not in adapters:
            return Matrices(weight.mT if self.transposed else weight, bias)
        left, right = adapters[name](len(weight))
        if self.transposed:
            weight, left, right = weight.mT, right.mT, left.mT
        return Matrices(weight, bias, right.to(weight.dtype).contiguous(), left.to(weight.dtype).contiguous())


def _factors(a: Tensor, b: Tensor, scale: float, swapped: bool, count: int) -> tuple[Tensor, Tensor]:
    """Returns two tensors whose product is what a peft adapter adds to the stored weight."""
    left, right = b.unflatten(1, (-1, count)).permute(2, 0, 1) * scale, a.unflatten(0, (count, -1))
    return (right.mT, left.mT) if swapped else (left, right)


class _Reader(nn.Module):
    """It returns its stored weight, which shows what an adapter has added to that."""

    stored: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self.stored * 1


def _adapter_order(wrapper: nn.Module, name: str | None, *_: bool) -> str:
    """Returns which way round this class of wrapper multiplies its factors."""
    for order, shape in (("plain", (3, _INNER, _HIDDEN)), ("swapped", (3, _HIDDEN, _INNER))):
        twin, base = stand_in.shell(wrapper), _Reader()
        base.stored = stored = stand_in.random_weight(*shape)
        children_of(twin).update({part: nn.ModuleDict() for part in children_of(wrapper)}, base_layer=base)
        vars(twin).update(parameter_name="stored", num_experts=3)
        a, b = stand_in.linear(_HIDDEN, 3 * _RANK, False), stand_in.linear(3 * _RANK, _INNER, False)
        expected, leaves = stored * 1, list[Tensor]([stored])
        if name is not None:
            twin.lora_A[name], twin.lora_B[name], twin.scaling[name] = a, b, 0.7
            expected = stored + torch.bmm(*_factors(a.weight, b.weight, 0.7, order == "swapped", 3))
            leaves = [stored, a.weight, b.weight]
        if agrees(observe(expected.clone, leaves), partial(twin, stored), leaves):
            return order
    raise Declined("it is not an adapter that we know")


def _adapters(module: Any) -> tuple[nn.Module, _Adapters] | None:
    """Returns the experts inside peft's wrappers, one for each weight, and what makes their factors."""
    adapters: _Adapters = {}
    while "base_layer" in children_of(module):
        is_simple, name = active_adapter(module)
        switches = (value for value in vars(module).values() if type(value) is bool)
        order = class_verdict(_adapter_order, module, name, *switches) if is_simple else None
        if order is None or module.parameter_name in adapters or not can_bypass(module.base_layer):
            return None
        if name is not None:
            a, b = module.lora_A[name].weight, module.lora_B[name].weight
            if not (is_plain(a) and is_plain(b)):
                return None
            adapters[module.parameter_name] = partial(
                _factors, a, b, module.scaling[name], order == "swapped"
            )
        module = module.base_layer
    return module, adapters


def _parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def is_candidate(module: nn.Module) -> bool:
    """Returns whether it takes tokens, choices and their weights.

    The weights' shapes may be hidden in a shard.
    """
    base = stand_in.base_of(module)
    if len(stand_in.own_weights(base)) < 2 or "original_module" in children_of(module):
        return False
    names = _parameter_names(base)
    return len(names) == 3 and "weight" in names[2] + type(base).__name__.lower().replace("experts", "weight")


def _gates(module: nn.Module, gated: bool) -> Iterator[ExpertActivation]:
    if not gated:
        yield from (ExpertActivation(kind, False) for kind in KINDS)
        return
    values = (value for inner in module.modules() for value in vars(inner).values())
    numbers = list(dict.fromkeys(x for x in values if type(x) is float and 0 < x < 1e4))
    for limit, shift, interleaved in product((None, *numbers), (0.0, 1.0), (False, True)):
        yield from (ExpertActivation(kind, True, interleaved, 1.0, limit, shift) for kind in KINDS)
        yield from (
            ExpertActivation("silu", True, interleaved, alpha, limit, shift)
            for alpha in numbers
            if alpha != 1
        )
    yield from (ExpertActivation("silu", caps=caps) for caps in product(numbers, numbers))


def recognise(module: nn.Module, hidden_shapes: HiddenShapes) -> FusedExperts:
    base = stand_in.base_of(module)
    shapes = tuple(
        (name, hidden_shapes.get((id(base), name)) or whole_shape(getattr(base, name)) or ())
        for name in stand_in.own_weights(base)
    )
    return verdict(_probe, base, shapes)


def _probe(module: nn.Module, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> FusedExperts:
    """Returns the form of these experts. `module` has no wrappers. `shapes` are those of its weights."""
    stand_in.require_only(module, dict(shapes))
    matrices = [(name, shape) for name, shape in shapes if len(shape) == 3]
    vectors = [(name, shape[1]) for name, shape in shapes if len(shape) == 2]
    pairs = permutations(matrices) if len(matrices) == 2 and len(shapes) == 2 + len(vectors) else ()
    for ((up, up_shape), (down, down_shape)), transposed in product(pairs, (False, True)):
        (made, hidden), (returned, inner) = (
            shape[:0:-1] if transposed else shape[1:] for shape in (up_shape, down_shape)
        )
        if returned != hidden or made not in (inner, 2 * inner):
            continue
        count, small = up_shape[0], _INNER * made // inner
        sizes = {up: (small, _HIDDEN), down: (_HIDDEN, _INNER)}
        biases = tuple(
            next((n for n, size in vectors if size == width and n.startswith(own)), None)
            for own, width in ((up, made), (down, hidden))
        )
        if len(vectors) != sum(name is not None for name in biases):
            continue
        twin = stand_in.shell(module)
        if "config" in vars(module):
            group_experts_as(module.config, twin.config)
        children_of(twin).update({name: stand_in.of(child) for name, child in module.named_children()})
        for name, value in vars(module).items():
            if type(value) is int and "num" not in name and value in (hidden, inner):
                vars(twin)[name] = _HIDDEN if value == hidden and "inter" not in name else _INNER
        for (name, size), bias in zip(sizes.items(), biases, strict=True):
            parameters_of(twin)[name] = stand_in.random_weight(
                count, *(size[::-1] if transposed else size), scale=0.25
            )
            parameters_of(twin).update({bias: stand_in.random_weight(count, size[0])} if bias else {})
        options = (
            FusedExperts((up, down), (biases[0], biases[1]), transposed, gate)
            for gate in _gates(module, made > inner)
        )
        if found := _first_alike(twin, count, options):
            return found
    raise Declined("its experts are not MLPs of a form that we know")


def _first_alike(twin: nn.Module, count: int, options: Iterator[FusedExperts]) -> FusedExperts | None:
    some = torch.randperm(count)[:3]
    index = some[torch.rand(_TOKENS, len(some)).argsort(1)[:, :2]]
    weights, cases = sample(*index.shape), []
    for scale in (1.0, 10.0, 1e4):  # Large values show a clamp.
        leaves = [sample(_TOKENS, _HIDDEN, scale=scale), weights, *twin.parameters()]
        try:
            cases.append((leaves, observe_module(twin, [leaves[0], index, weights], leaves)))
        except Declined:
            return None
    for option in options:
        if all(agrees(seen, partial(option, twin, "torch", x[0], index, weights), x) for x, seen in cases):
            return option if _holds_for_every_expert(twin, count, option) else None
    return None


def _holds_for_every_expert(twin: nn.Module, count: int, option: FusedExperts) -> bool:
    inputs = (
        sample(count, _HIDDEN),
        (torch.arange(count)[:, None] + torch.arange(2)) % count,
        sample(count, 2),
    )
    with torch.no_grad():
        return agrees(observe(partial(twin, *inputs)), partial(option, twin, "torch", *inputs))


class TokenWise(nn.Module):
    """It stands for recognised experts in a larger stand-in, where their real size would be slow."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = _parameter_names(stand_in.base_of(module))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, index, weights = (*args, *(kwargs[name] for name in self.names[len(args) :]))
        return x.roll(1, -1) * (weights * index.cos()).sum(-1, keepdim=True)


KIND = LeafKind("experts", is_candidate, recognise)
