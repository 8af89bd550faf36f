"""This module says whether a hook would notice that a module's work is done in another way."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar

import torch
from torch import nn

from ..._compat.device_hooks import only_moves_to
from ..._compat.modules import GLOBAL_HOOKS, HookTable, forward_slot, hooks_of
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
# While a block reads its modules, this is its input's device. A hook that only moves inputs there is idle.
block_device: ContextVar[torch.device | None] = ContextVar("block_device", default=None)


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
    if forward is not None and type(forward) is not Patch and not _is_idle_device_hook(module):
        return False
    tables = hooks_of(module)
    return not (any(tables) or any(GLOBAL_HOOKS)) or not any_must_run(tables)


def _is_idle_device_hook(module: nn.Module) -> bool:
    if (device := block_device.get()) is None or not only_moves_to(module, device):
        return False
    inner = module.__dict__[forward_slot(module)]
    return type(inner) is Patch or getattr(inner, "__func__", None) is type(module).forward
