"""Takes peft's layers off a model's tensors, a part at a time and without touching the model."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


def without_adapters(skeleton: nn.Module, tensors: Tensors, merge: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields `tensors` of the adapted `skeleton` by the plain model's names. Merged ones are in fp32."""
    left = dict(tensors)
    for path, wrapper in _outermost_wrappers(skeleton):
        own = {name[len(path) + 1 :]: left.pop(name) for name in tensors if name.startswith(f"{path}.")}
        if own:
            for name, value in _unwrap(_with_tensors(wrapper, own, merge), merge).state_dict().items():
                yield f"{path}.{name}", value
    yield from left.items()


def _is_wrapper(module: nn.Module) -> bool:
    return hasattr(module, "unload_and_optionally_merge_module") or hasattr(module, "get_base_layer")


def _outermost_wrappers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if _is_wrapper(child):
            yield path + name, child
        else:
            yield from _outermost_wrappers(child, f"{path}{name}.")


def _with_tensors(wrapper: nn.Module, tensors: Tensors, merge: bool) -> nn.Module:
    """Returns a copy of `wrapper` that holds `tensors`. A tied or repeated weight is thus merged apart."""
    filled = copy.deepcopy(wrapper)
    holders = dict(filled.named_modules(remove_duplicate=False))
    for name, value in tensors.items():
        path, _, attribute = name.rpartition(".")
        if (holder := holders.get(path)) is None:
            continue  # MonteCLoRA's sampler, which only training uses, is not built on the meta device.
        value = value.to(torch.float32, copy=True) if merge and value.is_floating_point() else value
        is_weight = isinstance(getattr(holder, attribute), nn.Parameter)
        setattr(holder, attribute, nn.Parameter(value, requires_grad=False) if is_weight else value)
    return filled


@torch.no_grad()
def _unwrap(module: Any, merge: bool) -> nn.Module:
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    elif hasattr(module, "get_base_layer"):
        if merge:
            module.merge()
        module = module.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, _unwrap(child, merge))
    return module
