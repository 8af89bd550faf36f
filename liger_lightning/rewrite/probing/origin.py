"""This module says whose code a function is, and which values can change without our seeing it.

A numeric probe is evidence enough for the libraries that the family sweep covers. All other code is
*foreign*: a subclass, remote code or a patch. It must also be shown to hold no state (`code.py`), and not to
branch on the batch (`branches.py`).
"""

import logging
import sys
from enum import Enum
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType

import torch
from torch import nn

from ..._compat.modules import forward_slot
from ..core.patch import Patch, patch_of

# These are the libraries that the sweep covers, and the packages that those call. Their code is followed, so
# that a patch inside it is found.
_LIBRARIES = {"transformers", "peft", "bitsandbytes", "accelerate", "deepspeed", "huggingface_hub", "kernels"}
_LIBRARIES |= {"causal_conv1d", "einops", "fla", "flash_attn", "mamba_ssm", "safetensors"}
_LIBRARIES |= {"composer", "llmfoundry"}  # Tests of their own cover the modules that these two bring.
_FOUNDATIONS = {"torch", "triton", "numpy", "liger_lightning", "packaging", "typing_extensions"}
# Any other part of Python's own library may read a clock, a file or a random generator.
_STATELESS = {"abc", "builtins", "collections", "contextlib", "copy", "dataclasses", "enum", "functools"}
_STATELESS |= {"inspect", "logging", "math", "numbers", "operator", "re", "types", "typing", "warnings"}
_CONSTANTS: tuple[type, ...] = (bool, int, float, complex, str, bytes, range, slice, type(None), type(...))
_CONSTANTS += (Enum, torch.dtype, torch.device, torch.finfo, logging.Logger)
_CONSTANTS += (GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType)
STATEFUL_BUILTINS = {"eval", "exec", "globals", "input", "next", "open", "print", "__import__"}


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_followed(module_name: object) -> bool:
    """Returns whether a patch could hide in what this Python module's functions read."""
    return (package := _package(module_name)) not in _FOUNDATIONS and package not in sys.stdlib_module_names


def is_foreign_name(module_name: object) -> bool:
    return is_followed(module_name) and _package(module_name) not in _LIBRARIES


def has_foreign_wrapper(module: nn.Module) -> bool:
    """Returns whether foreign code has been put round our patch of this module."""
    forward = vars(module).get(forward_slot(module)) if patch_of(module) else None
    while forward is not None and not isinstance(forward, Patch):
        # `functools.wraps` copies a function's `__module__`, but not its globals.
        if is_foreign_name(getattr(forward, "__globals__", {}).get("__name__", type(forward).__module__)):
            return True
        forward = getattr(forward, "__wrapped__", None)
    return False


def is_stateful_name(module_name: object) -> bool:
    """Returns whether this Python module is there to read or change something outside a model."""
    package = _package(module_name)
    if package in sys.stdlib_module_names:
        return package.lstrip("_") not in _STATELESS
    return "random" in str(module_name).split(".")


def is_constant(value: object) -> bool:
    """Returns whether `value` will act the same for as long as it exists."""
    if isinstance(value, BuiltinFunctionType):
        owner = value.__self__
        if owner is None or isinstance(owner, type(sys) | type):
            return not is_stateful_name(value.__module__)
        return type(owner).__name__ == "PyCapsule"  # It is a function of a compiled extension.
    return isinstance(value, _CONSTANTS) or type(value).__module__ in ("typing", "dataclasses", "torch._ops")


def is_config(value: object) -> bool:
    return type(value).__name__.endswith("Config") and hasattr(value, "__dict__")
