"""This module keeps transformers' kernels from the Hub off while a model is rewritten.

transformers puts them back on a model's modules at each `train()` or `eval()`, over whatever is there.
"""

from torch import nn

from ..._compat.transformers import uses_hub_kernels

_MARK = "_liger_turned_off_hub_kernels"


def turn_off(model: nn.Module) -> bool:
    """Turns the model's Hub kernels off. Returns whether any were on, now or before an earlier rewrite."""
    found = False
    for module in model.modules():
        if uses_hub_kernels(module):
            module.use_kernels = False  # type: ignore[assignment]
            module.__dict__[_MARK] = True
        found = found or _MARK in module.__dict__
    return found


def turn_back_on(model: nn.Module) -> None:
    for module in model.modules():
        if module.__dict__.pop(_MARK, False):
            module.use_kernels = True  # type: ignore[assignment]
