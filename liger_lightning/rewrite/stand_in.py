"""Small copies of modules with random weights. Real weights may be sharded or on `meta`, so none is read."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._wrappers import unwrapped
from .probe import Declined

# Primes, so that a module which splits its width into groups fails instead of matching by chance.
WIDTH, INNER_WIDTH = 23, 37

_CALL_OVERRIDES = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


def widths(module: nn.Module) -> tuple[int, int] | None:
    """The input and output width of a linear layer of any kind: adapted, quantised or GPT-2's."""
    module = _base(module)
    for names in (("in_features", "out_features"), ("nx", "nf")):
        found = getattr(module, names[0], None), getattr(module, names[1], None)
        if isinstance(found[0], int) and isinstance(found[1], int):
            return found[0], found[1]
    return None


def linear_children(module: nn.Module) -> dict[str, tuple[int, int]]:
    return {name: found for name, child in module.named_children() if (found := widths(child))}


def own_weights(module: nn.Module) -> list[str]:
    """Names of the module's own parameters. FSDP1 may have turned them into plain attributes."""
    names = [
        name for name, value in module._parameters.items() if value is not None and name != "_flat_param"
    ]
    return names + [name for name in ("weight", "bias") if isinstance(module.__dict__.get(name), Tensor)]


def _base(module: nn.Module) -> nn.Module:
    """The module inside FSDP's, checkpointing's and PEFT's wrappers."""
    module = unwrapped(module)
    inner = module._modules.get("base_layer") or module._modules.get("original_module")
    return module if inner is None else _base(inner)


def _parameter(*shape: int, scale: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, dtype=torch.float32) * scale)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    layer._parameters["weight"] = _parameter(outputs, inputs, scale=inputs**-0.5)
    layer._parameters["bias"] = _parameter(outputs, scale=0.3) if bias else None
    return layer


def shell(module: nn.Module) -> Any:
    """The module's class and settings, in train mode, with no weights, children, hooks or patches."""
    module = _base(module)
    # FSDP2 gives a module a subclass of its own class.
    kind = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed"))
    twin: Any = object.__new__(kind)
    for name, value in module.__dict__.items():
        if name not in _CALL_OVERRIDES and name not in own_weights(module):
            twin.__dict__[name] = OrderedDict() if "hooks" in name and isinstance(value, dict) else value
    twin.__dict__.update(
        training=True,
        _modules={},
        _parameters={name: None for name, value in module._parameters.items() if value is None},
        _buffers={name: _buffer(value) for name, value in module._buffers.items()},
        _non_persistent_buffers_set=set(),
    )
    if "gradient_checkpointing" in twin.__dict__:
        twin.gradient_checkpointing = False
    return twin


def _buffer(value: Tensor | None) -> Tensor | None:
    if value is None:
        return None
    if not value.is_floating_point():
        return torch.zeros(value.shape, dtype=value.dtype) if value.is_meta else value.to("cpu", copy=True)
    return (
        torch.rand(value.shape, dtype=torch.float32)
        if value.is_meta
        else value.to("cpu", torch.float32, copy=True)
    )


def with_vectors(module: nn.Module, width: int) -> Any:
    """A shell whose own weights are random vectors of this width, as a norm's are."""
    twin = shell(module)
    for name in own_weights(_base(module)):
        if getattr(_base(module), name).ndim > 1:
            raise Declined(f"{type(twin).__name__}.{name} is a kind of weight that we do not know")
        twin._parameters[name] = _parameter(width, scale=0.5)
    if "normalized_shape" in twin.__dict__:
        twin.normalized_shape = (width,)
    return twin


def embedding(module: nn.Module, tokens: int) -> nn.Module:
    twin = shell(module)
    twin._parameters["weight"] = _parameter(tokens, WIDTH)
    twin.padding_idx = None
    return twin


def miniature(
    module: nn.Module, hidden: int, special: Callable[[nn.Module], nn.Module | None] | None = None
) -> Any:
    """`module` and all below it, with the model's width shrunk from `hidden` to WIDTH.

    `special` may supply the stand-in for any descendant.
    """
    twin, module = with_vectors(module, WIDTH), _base(module)
    inputs = [found[0] for found in linear_children(module).values()]
    for name, child in module._modules.items():
        small = None if child is None or special is None else special(child)
        if child is not None and small is None:
            found = widths(child)
            small = (
                miniature(child, hidden, special) if found is None else _small_linear(found, hidden, inputs)
            )
        twin._modules[name] = small
    return twin


def _small_linear(real: tuple[int, int], hidden: int, sibling_inputs: Iterable[int]) -> nn.Linear:
    def shrunk(width: int) -> int:
        return WIDTH if width == hidden else INNER_WIDTH

    # A layer that makes both gate and up is twice as wide as what its sibling takes.
    doubled = real[1] not in sibling_inputs and any(real[1] == 2 * width for width in sibling_inputs)
    return linear(shrunk(real[0]), 2 * shrunk(real[1] // 2) if doubled else shrunk(real[1]))


def replace_config(twin: nn.Module, config: Any) -> Any:
    """Give the stand-in's modules a copy of `config` that may be changed freely, and return it."""
    private = copy.deepcopy(config)
    for module in twin.modules():
        if module.__dict__.get("config") is config:
            module.__dict__["config"] = private
    return private
