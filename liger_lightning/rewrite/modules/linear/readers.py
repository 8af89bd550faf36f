"""This module reads a linear layer's weights for the block or the head, where a call would do nothing more.

Each reader proposes a `Linear` from a module's attributes. A probe of the module's class then has to agree.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...._compat.modules import CHILDREN, PARAMETERS, children_of, parameters_of
from ....block.linear import Dense, Linear
from ....block.lora import Lora
from ...core.declined import Declined
from ...core.hooks import can_bypass
from ...core.patch import parameter
from ...probing import stand_in
from ...probing.code import class_of, code_of
from ...probing.fingerprint import class_verdict
from ...probing.probe import agrees, observe_module, sample
from ...probing.stand_in import WIDTH, LowRankLinear
from .four_bit import four_bit

_OUTPUTS = 11
_NUMBERS = (float, int, np.float64)
_LINEAR_SETTINGS = {"training", "forward", "weight", "bias", "in_features", "out_features", "nf", "nx"}


def _matches(twin: nn.Module, definition: Callable[[Tensor], Tensor]) -> bool:
    for scale in (1.0, 1e4):  # Large values show a clamp.
        leaves = [sample(2, 3, WIDTH, scale=scale), *twin.parameters()]
        if not agrees(observe_module(twin, leaves[:1], leaves), partial(definition, leaves[0]), leaves):
            return False
    return True


def _orientation(module: nn.Module) -> str:
    stand_in.require_only(module, ("weight", "bias"))
    twin, transposed = stand_in.shell(module), "nf" in vars(module)
    weight = stand_in.random_weight(*((WIDTH, _OUTPUTS) if transposed else (_OUTPUTS, WIDTH)))
    parameters_of(twin).update(weight=weight, bias=stand_in.random_weight(_OUTPUTS))
    vars(twin).update({"nf": _OUTPUTS} if transposed else {})
    if not _matches(twin, lambda x: x @ (weight if transposed else weight.T) + twin.bias):
        raise Declined("it is not a plain linear layer")
    return "transposed" if transposed else "plain"


def _as_linear(module: nn.Module) -> str:
    kind = class_of(module)
    if code_of(kind).is_foreign:
        return _orientation(module)
    is_stock = kind.forward is nn.Linear.forward
    # One probe speaks for all instances of a library's class, so they must have no settings of their own.
    if not (is_stock or all(name.startswith("_") or name in _LINEAR_SETTINGS for name in vars(module))):
        raise Declined("it has settings of its own")
    return _orientation(stand_in.linear(WIDTH, _OUTPUTS) if is_stock else module)


def is_plain_class(module: nn.Module) -> bool:
    return class_verdict(_as_linear, module) == "plain"


def _dense(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """Returns the weight as (outputs, inputs) and the bias, or None if the module must be called.

    A step reads hundreds of these on the host, so the usual case makes few calls.
    """
    state = vars(module)
    if state[CHILDREN] or not can_bypass(module):
        return None
    own = state[PARAMETERS]
    if "weight" in own and "bias" in own and "weight" not in state and "bias" not in state:
        weight, bias = own["weight"], own["bias"]
    else:
        weight, bias = parameter(module, "weight"), parameter(module, "bias")
    if type(weight) not in (nn.Parameter, Tensor) or not weight.dtype.is_floating_point:
        return None
    orientation = class_verdict(_as_linear, module)
    return None if orientation is None else (weight if orientation == "plain" else weight.T, bias)


def dense(module: nn.Module) -> Linear | None:
    found = _dense(module)
    return None if found is None else Dense(*found)


class _Ramp(nn.Module):
    """It stands for dropout, to show where that is applied."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.linspace(0, 2, WIDTH)


def _is_lora(module: nn.Module, name: str | None) -> bool:
    twin = stand_in.shell(module)
    base = stand_in.linear(WIDTH, _OUTPUTS)
    a, b = stand_in.linear(WIDTH, 3, False), stand_in.linear(3, _OUTPUTS, False)
    children_of(twin).update({part: nn.ModuleDict() for part in children_of(module)}, base_layer=base)
    if name is None:
        return _matches(twin, base)
    twin.lora_A[name], twin.lora_B[name], twin.lora_dropout[name], twin.scaling[name] = a, b, _Ramp(), 0.7
    return _matches(twin, lambda x: base(x) + 0.7 * b(a(_Ramp()(x))))


def active_adapter(module: Any) -> tuple[bool, str | None]:
    """Returns whether a peft layer has at most one plain adapter at work, and that adapter's name."""
    state, children = vars(module), children_of(module)
    if module.merged or not can_bypass(module) or "lora_A" not in children:
        return False, None
    adapters = children_of(children["lora_A"])
    active = [] if module.disable_adapters else list(filter(adapters.__contains__, module.active_adapters))
    if not active:
        # Other kinds, such as AdaLoRA, keep their weights elsewhere.
        held = (
            children_of(part) | parameters_of(part) for name, part in children.items() if name != "base_layer"
        )
        return module.disable_adapters or all(x.keys().isdisjoint(module.active_adapters) for x in held), None
    varies = active[0] in state.get("lora_variant", ()) or state.get("use_dora", {}).get(active[0])
    # A scale that is a tensor may need a gradient, or change in place.
    has_a_number = type(state["scaling"].get(active[0])) in _NUMBERS
    return len(active) == 1 and has_a_number and not varies, active[0]


def lora_parts(module: Any) -> tuple[Linear, nn.Module | None] | None:
    """Returns a LoRA layer, and its dropout module if that is no plain one or may drop something."""
    children = children_of(module)
    base = linear_of(children["base_layer"]) if "base_layer" in children and "lora_A" in children else None
    if base is None or type(base) is Lora:
        return None
    is_simple, name = active_adapter(module)
    if not (is_simple and class_verdict(_is_lora, module, name)):
        return None
    if name is None:
        return base, None
    a, b = _dense(children_of(children["lora_A"])[name]), _dense(children_of(children["lora_B"])[name])
    if a is None or b is None or a[1] is not None or b[1] is not None:
        return None
    dropout = children_of(children["lora_dropout"])[name]
    chance = _chance(dropout)
    found = Lora(base, a[0], b[0], module.scaling[name], chance or 0.0)
    return found, None if chance == 0 else dropout


def _chance(dropout: nn.Module) -> float | None:
    """Returns how likely a value is to be dropped, or None for a module that must be called."""
    if type(dropout) not in (nn.Identity, nn.Dropout) or not can_bypass(dropout):
        return None
    return dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0


def lora(module: nn.Module) -> Linear | None:
    found = lora_parts(module)
    return None if found is None or (found[1] is not None and not found[0].draws) else found[0]


class _LowRank(Linear):
    """It lets the block run a stand-in's linear layer."""

    def __init__(self, module: LowRankLinear) -> None:
        self.own, self.call = vars(module), module.forward

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self.call(x)

    def input_grad(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        dx = dy @ self.own["second"] * self.own["scale"] @ self.own["first"]
        return dx if onto is None else onto + dx


READERS: tuple[Callable[[nn.Module], Linear | None], ...] = (dense, lora, four_bit)


def linear_of(module: nn.Module) -> Linear | None:
    """Returns the layer's weights for the block, or None if it is hooked, sharded or of an unknown kind."""
    if type(module) is LowRankLinear:
        return _LowRank(module)
    for read in READERS:
        if (found := read(module)) is not None:
            return found
    return None
