"""Sees through what FSDP, activation checkpointing and torch.compile put round modules and tensors."""

from typing import Any

from torch import Tensor, nn

from .modules import children_of

_WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_COMPILED_CHILD = "_orig_mod"
_IN_NAMES = {*_WRAPPED_CHILDREN, _COMPILED_CHILD}


def unwrapped(module: Any) -> nn.Module:
    """Returns the module inside FSDP's and activation checkpointing's wrappers."""
    for name in _WRAPPED_CHILDREN:
        if name in children_of(module):
            return unwrapped(children_of(module)[name])
    return module


def is_checkpointed(module: nn.Module) -> bool:
    """Returns whether one of those wrappers is activation checkpointing's."""
    children, (sharded, checkpointed) = children_of(module), _WRAPPED_CHILDREN
    return checkpointed in children or (sharded in children and is_checkpointed(children[sharded]))


def uncompiled(module: nn.Module) -> nn.Module:
    """Returns the module inside torch.compile's wrapper."""
    return getattr(module, _COMPILED_CHILD, module)


def plain_name(name: str) -> str:
    """Returns a module's or a parameter's name as it is without the wrappers."""
    return ".".join(part for part in name.split(".") if part not in _IN_NAMES)


def local_part(tensor: Any) -> Tensor:
    """Returns what this rank holds of a tensor that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)
