"""Pickles of earlier releases name private modules that are gone. This gives those names something to load.

Options and reports load as they were. Every other object loads as an inert one, and each patch rewrites its
module again when that first runs.
"""

import sys
from types import ModuleType

from .core import patch
from .core.options import Options
from .core.report import Report

_GONE = (
    *("attention", "embedding", "head", "layer", "layout", "ledger", "mlp", "model", "norm", "older_masks"),
    *("options", "patch", "report", "rope", "session", "stack", "stack_probe"),
)


class _Inert:
    """Takes whatever state the file has for it."""


_KEPT = {"Options": Options, "Report": Report, "Patch": patch.Patch, "original": patch.original}


def _load(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return _KEPT.get(name, _Inert)


def register() -> None:
    for name in _GONE:
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = _load
