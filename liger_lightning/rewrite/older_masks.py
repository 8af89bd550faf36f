"""Get a layout past transformers 4's mask builder, which checks and inverts a 4-D mask."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._wrappers import unwrapped
from .layout import Carrier
from .patch import install
from .private_globals import globals_used, with_global

_BUILDER = "_prepare_4d_causal_attention_mask"


def _build(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return args[0] if args and type(args[0]) is Carrier else theirs(*args, **kwargs)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return with_global(type(module).forward, _BUILDER, _build)(module, *args, **kwargs)


def let_layouts_through(model: nn.Module, layers: nn.ModuleList) -> None:
    for module in model.modules():
        holds_layers = unwrapped(module) is module and any(child is layers for child in module.children())
        if holds_layers and module is not model and _BUILDER in globals_used(type(module).forward):
            install(module, _forward)
