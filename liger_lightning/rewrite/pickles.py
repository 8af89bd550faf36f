"""A pickle of a rewritten model holds only its options. The model is rewritten again when it first runs.

Pickles of earlier releases also name private modules that are gone, which this module stands in for.
"""

import copyreg
import sys
from collections.abc import Callable
from dataclasses import asdict
from types import ModuleType
from typing import Any

from torch import nn

from .._compat.tensors import not_compiled
from .apply import Rewriter
from .core.options import Options
from .core.patch import Patch, original, patch_of, rewrite_of
from .core.report import Report

_FORMAT = 2
_GONE = (
    *("attention", "embedding", "head", "layer", "layout", "ledger", "mlp", "model", "norm", "older_masks"),
    *("options", "patch", "report", "rope", "session", "stack", "stack_probe"),
)


def load_forward(module: nn.Module, options: dict[str, Any] | None, format_version: int) -> Patch:
    """Returns the forward of a rewritten module. Pickles call this, as `liger_lightning.load_forward`."""
    if format_version > _FORMAT:
        raise ValueError(
            f"A later liger_lightning pickled this model, in format {format_version}. Upgrade to load it."
        )
    return Patch(module, original, None) if options is None else Patch(module, _first_run, Options(**options))


def _reduce(patch: Patch) -> tuple[Callable[..., Patch], tuple[object, ...]]:
    options = patch.options and dict(asdict(patch.options).items() - asdict(Options()).items())
    return load_forward, (patch.module(), options, _FORMAT)


@not_compiled
def _first_run(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    rewrite_if_copied(module)
    return (rewrite_of(module) or original)(module, *args, **kwargs)


def rewrite_if_copied(module: nn.Module) -> None:
    """Rewrites a module that was copied or unpickled, and has not run since."""
    if (patch := patch_of(module)) is not None and patch.rewrite is _first_run:
        assert patch.options is not None
        Rewriter(module, patch.options).run()


class _Inert:
    """It stands for any private class of an earlier release, and takes whatever state the file has for it."""


class _PatchOfFormat1:
    """Its state is the module and an inert rewrite. It turns into a `Patch` as it loads."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = state["rewrite"]
        options = getattr(old, "options", None) or Options(backend=getattr(old, "backend", "auto"))
        patch = load_forward(state["module"], None if old is original else vars(options), 1)
        self.__class__, self.__dict__ = Patch, vars(patch)  # type: ignore[assignment]


def _earlier_name(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    kept = {"Options": Options, "Report": Report, "Patch": _PatchOfFormat1, "original": original}
    return kept.get(name, _Inert)


def register() -> None:
    """Makes pickles name public things only, and gives the names of earlier releases something to load."""
    for public in (load_forward, Options, Report):
        public.__module__ = "liger_lightning"
    copyreg.pickle(Patch, _reduce)
    for name in _GONE:
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = _earlier_name
