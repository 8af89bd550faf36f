"""This private package holds the Triton kernels and their launchers, one op to a module.

Triton may be missing, so `kernels.norm` imports its module on first use. From then on it is a plain
attribute. Type checkers see ordinary imports.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "activation",
    "adamw",
    "adamw_8bit",
    "attention",
    "attention_hopper",
    "chunks",
    "convolution",
    "cross_entropy",
    "decoding",
    "delta_rule",
    "divergence",
    "dropout",
    "experts",
    "four_bit",
    "fp8",
    "gated_norm",
    "launch",
    "lora_mlp",
    "mamba",
    "norm",
    "recast",
    "rope",
    "sampling",
    "stacked",
]

if TYPE_CHECKING:
    from . import (
        activation,
        adamw,
        adamw_8bit,
        attention,
        attention_hopper,
        chunks,
        convolution,
        cross_entropy,
        decoding,
        delta_rule,
        divergence,
        dropout,
        experts,
        four_bit,
        fp8,
        gated_norm,
        launch,
        lora_mlp,
        mamba,
        norm,
        recast,
        rope,
        sampling,
        stacked,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
