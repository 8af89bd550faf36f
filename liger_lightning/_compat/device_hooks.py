"""Reads the hooks that accelerate puts on a model's modules for a `device_map`."""

from typing import Any

import torch
from torch import nn

_HOME = "accelerate.hooks"


def is_offloaded(module: nn.Module) -> bool:
    """Returns whether the module has its weights only while it is called."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))


def only_moves_to(module: nn.Module, device: torch.device) -> bool:
    """Returns whether the module's `forward` is accelerate's, and only moves inputs to `device`."""
    hook: Any = vars(module).get("_hf_hook")
    if (type(hook).__module__, type(hook).__name__) != (_HOME, "AlignDevicesHook"):
        return False
    wrapper = getattr(vars(module).get("forward"), "func", None)
    if hook.offload or hook.no_grad or getattr(wrapper, "__module__", None) != _HOME:
        return False
    target = device if hook.execution_device is None else torch.device(hook.execution_device)
    return target.type == device.type and target.index in (None, device.index)
