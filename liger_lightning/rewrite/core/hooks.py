"""This module says whether a hook would notice that a module's work is done in another way."""

from collections.abc import Iterable, Sequence

from torch import nn

from ..._compat.modules import GLOBAL_HOOKS, HookTable, hooks_of
from .patch import Patch

_ONLY_RECORD: tuple[str, ...] = ("transformers.utils", "liger_lightning.rewrite", "liger_lightning.hf")
_ONLY_RECORD += ("torch.utils.module_tracker",)
# Hooks from these packages gather weights or record outputs, and never look at a tensor's shape or values.
_HARMLESS = (
    *_ONLY_RECORD,
    "liger_lightning.distributed",
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.runtime.zero",
    "deepspeed.utils.nvtx",
    "composer.distributed",
    "composer.trainer",
)


def _any_but(known: tuple[str, ...], tables: Iterable[HookTable]) -> bool:
    functions = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return any(not (getattr(function, "__module__", None) or "").startswith(known) for function in functions)


def any_watches(tables: Sequence[HookTable]) -> bool:
    """Returns whether one of these hooks, or a global one, may look at what goes into or out of a module."""
    return (any(tables) or any(GLOBAL_HOOKS)) and _any_but(_HARMLESS, (*tables, *GLOBAL_HOOKS))


def any_must_run(tables: Sequence[HookTable]) -> bool:
    return (any(tables) or any(GLOBAL_HOOKS)) and _any_but(_ONLY_RECORD, (*tables, *GLOBAL_HOOKS))


def is_hooked(module: nn.Module) -> bool:
    return any_watches(list(hooks_of(module)))


def is_bound_to_a_batch(module: nn.Module) -> bool:
    """Returns whether a peft hook hands an adapter a value for each row, as for aLoRA or mixed batches."""
    hooks = (getattr(hook, "func", hook) for table in hooks_of(module) for hook in table.values())
    return any((getattr(hook, "__module__", None) or "").startswith("peft.tuners") for hook in hooks)


def can_bypass(module: nn.Module) -> bool:
    """Returns whether doing the module's work without calling it leaves nothing out."""
    forward = module.__dict__.get("forward")
    if forward is not None and type(forward) is not Patch:
        return False
    tables = hooks_of(module)
    return not (any(tables) or any(GLOBAL_HOOKS)) or not any_must_run(tables)
