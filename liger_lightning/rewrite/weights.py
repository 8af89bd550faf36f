"""Read a child's weights for the fused block, where that leaves out nothing that calling it would do."""

from typing import Any

from torch import nn

from ..ops._projection import Projection
from .patch import can_bypass, is_plain, parameter


def _plain_linear(module: Any) -> Projection | None:
    if type(module) is not nn.Linear or not can_bypass(module):
        return None
    weight = parameter(module, "weight")
    return (
        Projection(weight, parameter(module, "bias"))
        if is_plain(weight) and weight.is_floating_point()
        else None
    )


def is_lora(module: Any) -> bool:
    kind = type(module)
    return kind is not nn.Linear and kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def projection(module: Any) -> Projection | None:
    """None for a layer that is hooked, sharded, quantised or otherwise its own business."""
    if not is_lora(module):
        return _plain_linear(module)
    found = lora_parts(module)
    return None if found is None or found[1] is not None else found[0]


def lora_parts(module: Any) -> tuple[Projection, nn.Module | None] | None:
    """A LoRA layer's weights, and its dropout if that drops anything."""
    children = module._modules
    base = _plain_linear(children["base_layer"])
    if base is None or not can_bypass(module) or module.merged:
        return None
    adapters = children["lora_A"]._modules
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in adapters]
    if not active:
        return base, None
    name = active[0]
    if len(active) > 1 or name in getattr(module, "lora_variant", ()) or module.use_dora.get(name):
        return None
    a, b, dropout = (children[part]._modules[name] for part in ("lora_A", "lora_B", "lora_dropout"))
    a, b = _plain_linear(a), _plain_linear(b)
    if a is None or b is None or a.bias is not None or b.bias is not None:
        return None
    idle = type(dropout) is nn.Identity or (
        type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
    )
    weights = Projection(base.weight, base.bias, a.weight, b.weight, module.scaling[name])
    return weights, None if idle and can_bypass(dropout) else dropout
