"""Finetune Hugging Face models on fused Triton kernels: same loss, same checkpoints, less time and memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import losses, ops
    from . import nn as nn
    from .generation.sampler import generate
    from .lightning import Liger as Liger
    from .rewrite.apply import apply, revert
    from .rewrite.core.options import Options
    from .rewrite.core.report import Report

__version__ = "0.2.0"  # The build reads it from here.

# `Liger`, `distributed` and `nn` are public too. A star import must not need Lightning or hide torch's.
__all__ = ["Options", "Report", "apply", "generate", "losses", "ops", "revert"]

# Names load on first use, so that the command line starts without torch, and `apply` without a trainer.
_HOMES = {
    "Liger": ".lightning",
    "Options": ".rewrite.core.options",
    "Report": ".rewrite.core.report",
    "load_forward": ".rewrite.pickles",  # Pickles of rewritten models name it.
    "apply": ".rewrite.apply",
    "generate": ".generation.sampler",
    "revert": ".rewrite.apply",
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "losses", "nn", "ops"):
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
